# One Redis that loses no pin, for pods labelled detproxy/store-client=true. Its password is
# store-password in the Secret named detproxy.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [redis.yaml]
