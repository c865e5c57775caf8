engine: tgi-neuron
revision: llama-3.1-8b-instruct-1 # change it whenever the weights change
upstream: http://127.0.0.1:8000
strict:
  replicas: dns+http://tgi-strict:8000
  mode: solo
store: redis://detproxy-redis:6379/0
