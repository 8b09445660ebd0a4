# One engine on one NPU, with Valkey as its remote tier:
#   MODEL=Qwen/Qwen3-8B VALKEY_PASSWORD=$(openssl rand -hex 16) docker compose -f docker/compose.yaml up
name: lmcache-ascend

services:
  vllm:
    image: ${IMAGE:-lmcache-ascend:v0.35.0rc1}
    command:
      - vllm
      - serve
      - ${MODEL:?set MODEL to a model's id or path}
      - --kv-transfer-config
      - '{"kv_connector":"LMCacheAscendConnectorV1Dynamic","kv_role":"kv_producer","kv_connector_module_path":"lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1"}'
    environment:
      LMCACHE_MAX_LOCAL_CPU_SIZE: "20"
      LMCACHE_REMOTE_URL: valkey://:${VALKEY_PASSWORD:?set VALKEY_PASSWORD}@valkey:6379
    ports:
      - 127.0.0.1:8000:8000
    shm_size: 1g
    cap_add:
      - SYS_NICE # to interleave the pool over NUMA nodes
    ulimits:
      memlock: -1
    devices:
      - /dev/davinci0
      - /dev/davinci_manager
      - /dev/devmm_svm
      - /dev/hisi_hdc
    volumes:
      - /usr/local/dcmi:/usr/local/dcmi:ro
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
      - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
      - /etc/ascend_install.info:/etc/ascend_install.info:ro
      - ~/.cache:/root/.cache
    stop_grace_period: 40s
    depends_on:
      - valkey

  valkey:
    image: valkey/valkey:9
    user: valkey
    environment:
      VALKEY_PASSWORD: ${VALKEY_PASSWORD:?set VALKEY_PASSWORD}
    # A cache: it evicts when full, and keeps no snapshot. The password stays out of `ps`.
    command:
      - sh
      - -c
      - |
        exec valkey-server - <<CONFIG
        requirepass $$VALKEY_PASSWORD
        maxmemory 64gb
        maxmemory-policy allkeys-lru
        save ""
        CONFIG
