# Spillover on Kubernetes, under the KubeRay operator, 1.6 or newer. Push the image of deploy/Dockerfile, name it
# below, and then:
#
#     kubectl create secret generic spillover \
#         --from-literal=SPILLOVER_API_KEY="$(openssl rand -hex 24)" \
#         --from-literal=SPILLOVER_ADMIN_API_KEY="$(openssl rand -hex 24)"
#     kubectl apply --filename deploy/kuberay.yaml
#
# This manifest has not been applied to a cluster.
apiVersion: v1
kind: ConfigMap
metadata:
  name: spillover
data:
  spillover.yaml: |
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    device: cuda
    dp-size: 2
    host: 0.0.0.0
    port: 30000
    # This pool and the store's segment must fit a worker's memory limit.
    hicache-size: 32GiB
    hicache-storage-backend: mooncake
    hicache-storage-backend-extra-config:
      global_segment_size: 4GiB
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: spillover
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
  enableInTreeAutoscaling: true  # a replica that has no room gets a pod
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # no replica runs here
      dashboard-host: 127.0.0.1
      disable-usage-stats: "true"
      object-store-memory: "100000000"
    template:
      metadata:
        annotations:
          ray.io/overwrite-container-cmd: "true"
      spec:
        terminationGracePeriodSeconds: 90  # to drain
        containers:
          - name: head
            image: &image registry.example.com/spillover:cuda
            # The container lives as long as `spillover serve`, which is also what gets its SIGTERM.
            command: [tini, --, bash, -c]
            args:
              - |
                ulimit -n 65536
                rm -f /tmp/ray/ray_current_cluster
                eval "$KUBERAY_GEN_RAY_START_CMD" &
                until [ -s /tmp/ray/ray_current_cluster ]; do kill -0 $! || exit; sleep 1; done
                exec spillover serve --config /etc/spillover/spillover.yaml --ray-address auto
            envFrom:
              - secretRef: {name: spillover}
            volumeMounts:
              - {name: config, mountPath: /etc/spillover}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {memory: 16Gi}
        volumes:
          - name: config
            configMap: {name: spillover}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        object-store-memory: "100000000"
      template:
        spec:
          containers:
            - name: worker
              image: *image
              envFrom:
                - secretRef: {name: spillover}  # for HF_TOKEN, if you add one
              resources:
                limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}  # as many GPUs as tp-size, or a multiple
---
apiVersion: v1
kind: Service
metadata:
  name: spillover
spec:
  selector:
    ray.io/cluster: spillover
    ray.io/node-type: head
  ports:
    - {name: http, port: 30000}
---
# Mooncake authenticates nothing, so other pods may reach the router alone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spillover
spec:
  podSelector:
    matchLabels: {ray.io/cluster: spillover}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: spillover}
    - ports:
        - port: 30000
