# What the `ray up` files serve. Every option of `spillover serve` is a key here: see docs/reference/options.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct

dp-size: 2  # replicas in the whole cluster
tp-size: 1  # ranks in a replica, all on one machine
# device: cuda  # needed if the workers have GPUs and the head has none

# The router listens on the head. Its API keys, and the store's secret, come from the head's environment.
host: 0.0.0.0
port: 30000

# With no master named, one starts on the head. Each machine gives the store this much memory.
hicache-storage-backend: mooncake
hicache-storage-backend-extra-config:
  global_segment_size: 4GiB
