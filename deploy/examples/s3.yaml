# A bucket, with credentials from the AWS_* variables or the machine's role. Give the prefix a lifecycle rule.
model: HuggingFaceTB/SmolLM2-135M-Instruct

page-size: 256  # each object costs a request, so make them few and large

hicache-storage-backend: s3
hicache-storage-backend-extra-config:
  url: s3://my-bucket/kv-pages
  region: us-east-1
