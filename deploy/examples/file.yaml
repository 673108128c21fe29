# One machine, whose disk keeps pages across restarts.
model: HuggingFaceTB/SmolLM2-135M-Instruct

hicache-storage-backend: file
hicache-storage-backend-extra-config:
  path: ~/.cache/spillover/store  # best on local NVMe
  max_size: 200GiB
