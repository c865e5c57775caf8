-- Posts each line of a file in turn. Arguments: the file, then header names and values.
local requests, sent = {}, 0

function init(args)
    local headers = {}
    for i = 2, #args, 2 do headers[args[i]] = args[i + 1] end
    for body in io.lines(args[1]) do
        requests[#requests + 1] = wrk.format("POST", nil, headers, body)
    end
end

function request()
    sent = sent + 1
    return requests[sent % #requests + 1]
end

function done(summary)
    local e = summary.errors
    local errors = e.connect + e.read + e.write + e.status + e.timeout
    print(summary.requests, summary.duration, errors)
end
