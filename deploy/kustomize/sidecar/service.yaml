- op: add
  path: /spec/ports/0/targetPort
  value: detproxy
