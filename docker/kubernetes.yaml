# A store on every NPU node, which outlives the engines, and engines that share it.
# The pool counts against the store's memory limit, not the engines'.
apiVersion: v1
kind: ConfigMap
metadata:
  name: lmcache-ascend
data:
  LMCACHE_ASCEND_STORE_DIR: /run/lmcache-ascend
  LMCACHE_MAX_LOCAL_CPU_SIZE: "20"
  # For the engines too: the store writes an engine's KV only to the tiers that the engine names.
  LMCACHE_LOCAL_DISK: /var/cache/lmcache-ascend
  LMCACHE_MAX_LOCAL_DISK_SIZE: "500"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: lmcache-ascend-store
spec:
  selector:
    matchLabels: &store { app: lmcache-ascend-store }
  template:
    metadata:
      labels: *store
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9640" }
    spec:
      nodeSelector:
        accelerator: huawei-Ascend910
      terminationGracePeriodSeconds: 40 # it finishes its writes within 30
      containers:
        - name: store
          image: lmcache-ascend:v0.35.0rc1
          # `args`, since `command` would skip the entry point that sets up CANN.
          args: [lmcache-ascend, store, --workers=8, --metrics-port=9640, --metrics-host=0.0.0.0]
          ports:
            - { name: metrics, containerPort: 9640 }
          startupProbe: # it answers once it has allocated the whole pool
            httpGet: &health { path: /health, port: metrics }
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe: # a restart empties the pool, so only after a minute of silence
            httpGet: *health
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 6
          envFrom:
            - configMapRef: { name: lmcache-ascend }
          securityContext:
            capabilities:
              add: [SYS_NICE] # to interleave the pool over NUMA nodes
          resources:
            requests: { cpu: "4", memory: 180Gi }
            limits: { memory: 180Gi }
          volumeMounts:
            - { name: sockets, mountPath: /run/lmcache-ascend }
            - { name: disk, mountPath: /var/cache/lmcache-ascend }
      volumes:
        - name: sockets
          hostPath: { path: /run/lmcache-ascend, type: DirectoryOrCreate }
        - name: disk
          hostPath: { path: /var/cache/lmcache-ascend, type: DirectoryOrCreate }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: &engine { app: vllm }
  template:
    metadata:
      labels: *engine
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      nodeSelector:
        accelerator: huawei-Ascend910
      enableServiceLinks: false # a service named vllm would set VLLM_PORT
      initContainers:
        # An engine that finds no store starts its own, within its own memory limit.
        - name: wait-for-store
          image: lmcache-ascend:v0.35.0rc1
          args: [sh, -c, until lmcache-ascend status; do sleep 2; done]
          envFrom:
            - configMapRef: { name: lmcache-ascend }
          volumeMounts:
            - { name: sockets, mountPath: /run/lmcache-ascend }
      containers:
        - name: vllm
          image: lmcache-ascend:v0.35.0rc1
          args:
            - vllm
            - serve
            - Qwen/Qwen3-32B
            - --tensor-parallel-size=4
            - --kv-transfer-config
            - '{"kv_connector":"LMCacheAscendConnectorV1Dynamic","kv_role":"kv_producer","kv_connector_module_path":"lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1"}'
          envFrom:
            - configMapRef: { name: lmcache-ascend }
          ports:
            - containerPort: 8000
          readinessProbe:
            httpGet: { path: /health, port: 8000 }
          securityContext:
            capabilities:
              add: [IPC_LOCK] # for RDMA, and for the direct route on Linux before 5.19
          resources:
            limits:
              huawei.com/Ascend910: 4 # Ascend's device plugin and runtime mount the driver
          volumeMounts:
            - { name: sockets, mountPath: /run/lmcache-ascend }
            - { name: shm, mountPath: /dev/shm }
            # For the store that an engine runs while the node's own restarts.
            - { name: disk, mountPath: /var/cache/lmcache-ascend }
      volumes:
        - name: disk
          hostPath: { path: /var/cache/lmcache-ascend, type: DirectoryOrCreate }
        - name: sockets
          hostPath: { path: /run/lmcache-ascend, type: DirectoryOrCreate }
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: { app: vllm }
  ports:
    - port: 8000
