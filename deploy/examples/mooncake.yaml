# A Mooncake master that you run yourself, which several deployments can share. Keep it on a trusted network.
model: HuggingFaceTB/SmolLM2-135M-Instruct

hicache-storage-backend: mooncake
hicache-storage-backend-extra-config:
  master_server_address: mooncake.internal:50051
  global_segment_size: 16GiB  # from each machine; 0 if you run the owners too
  replica_num: 2  # a page then outlives the loss of one machine
  protocol: tcp  # or rdma, with the cards in device_name
