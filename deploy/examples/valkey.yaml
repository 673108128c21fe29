# A Valkey or Redis server. Give it a `maxmemory`, and `maxmemory-policy allkeys-lru`.
model: HuggingFaceTB/SmolLM2-135M-Instruct

hicache-storage-backend: valkey
hicache-storage-backend-extra-config:
  url: valkey://cache.internal:6379
  ttl: 86400  # seconds that a page lives after its last use
