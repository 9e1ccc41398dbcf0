# docs/kubernetes.md explains these.

image:
  # Build it from deploy/Dockerfile, and push it where your nodes can pull.
  repository: geminga
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The release's name by default. The volumes keep the name that they were first used with.
clusterName: ""

# Ensemble, write quorum and ack quorum.
quorum: 3/3/2

# etcd://HOST:PORT,... or zk://HOST:PORT,...[/PATH], in place of the coord pods.
metadataUrl: ""

# `uring` is faster, and needs a seccomp profile that allows it: `Localhost` with
# deploy/seccomp.json on every node, or `Unconfined`.
io: epoll
seccompProfile:
  type: RuntimeDefault

tls:
  # A Secret with tls.crt and tls.key, which clients are shown. It turns TLS on.
  secretName: ""
  # With TLS on, leaves the plain ports closed.
  only: true

peerTls:
  # A Secret with ca.crt, tls.crt and tls.key, for *.RELEASE-nodes.NAMESPACE.svc.cluster.local.
  # Authentication and tls.only need it.
  secretName: ""
  # Or `quic`.
  transport: tls

# Keys of docs/settings.md, for every pod. Each role can add its own.
#   auth:
#     superuser_roles: [operator]
settings: {}

# Keys that name a file, each with the SECRET/KEY that holds it. Each role can add its own.
#   auth:
#     token_secret_file: geminga-auth/secret.key
secretFiles: {}

clusterDomain: cluster.local

# How long the cluster's DNS may give a pod's old address. A new pod is not ready before then.
dnsCacheSeconds: 30

# On OpenShift, set each of the three ids to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

# Each role also takes settings, secretFiles, env, podLabels, podAnnotations, nodeSelector,
# tolerations, priorityClassName and serviceAccountName. It runs a shard for each CPU that it requests.

broker:
  replicas: 2
  # Whether two of the role's pods may share a node when there is no other: `preferred` lets them.
  antiAffinity: preferred
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {memory: 1Gi}

bookie:
  replicas: 3
  antiAffinity: required
  # What a ledger's copies are spread over: `zone` or `node`. Only Kubernetes 1.35 and later tell
  # a pod its zone, so `auto` is `zone` there and `node` before.
  rack: auto
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {memory: 1Gi}
  journal:
    # Without a volume of its own it shares the ledgers', and each byte is written once.
    separate: true
    size: 10Gi
    # The cluster's default class by default.
    storageClassName: ""
  ledgers:
    size: 100Gi
    storageClassName: ""

coord:
  replicas: 3
  antiAffinity: required
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 512Mi}
  volume:
    size: 10Gi
    storageClassName: ""

proxy:
  # With 0, only clients inside Kubernetes can connect.
  replicas: 2
  antiAffinity: preferred
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 512Mi}
  service:
    type: ClusterIP
    annotations: {}
