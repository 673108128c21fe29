"""Streams an answer over gRPC. Start the server with --grpc-port 50051, then run: python grpc_client.py [HOST:PORT]"""

import sys

import grpc

from spillover.cluster.grpc.v1 import inference_pb2 as pb
from spillover.cluster.grpc.v1.inference_pb2_grpc import InferenceStub

question = pb.ChatMessage(role="user", content="Why is the sky blue?")
request = pb.GenerateRequest(
    prompt=pb.Prompt(chat=pb.Chat(messages=[question])),
    sampling=pb.SamplingParams(max_tokens=64, temperature=0),
)

with grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051") as channel:
    for response in InferenceStub(channel).Generate(request, timeout=120):
        print(response.text, end="", flush=True)

usage = response.finish.usage
print(f"\n{usage.prompt_tokens} tokens in, {usage.completion_tokens} out")
