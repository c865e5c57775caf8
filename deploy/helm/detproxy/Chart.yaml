apiVersion: v2
name: detproxy
description: A gateway that pins the first sound answer to each greedy LLM request
type: application
version: 0.1.0
appVersion: 0.1.0
