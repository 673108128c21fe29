"""A program in SGLang's frontend language. It needs SGLang's client: see docs/guides/switch.md.

Start the server, then run: python sglang_program.py [URL]
"""

import sys

import sglang as sgl


@sgl.function
def describe(s, animal):
    s += sgl.system("You are a zoologist who answers questions about animals briefly, and in plain words.")
    s += sgl.user(f"Tell me about the {animal}.")
    with s.assistant():
        s += f"The {animal} is a" + sgl.select("kind", [" bird", " fish", " mammal"])
        s += ". Its number of legs is " + sgl.gen("legs", regex=r"[0-9]") + "."

    forks = s.fork(2)
    for fork, question in zip(forks, ["What does it eat?", "Where does it live?"], strict=True):
        fork += sgl.user(question)
        fork += sgl.assistant(sgl.gen("answer", max_tokens=32, stop="."))
    s["answers"] = [(fork["answer"], fork.get_meta_info("answer")) for fork in forks]


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000"
sgl.set_default_backend(sgl.RuntimeEndpoint(url, chat_template_name="chatml"))

for state in describe.run_batch([{"animal": "eagle"}, {"animal": "horse"}], temperature=0):
    print(f"a{state['kind']} with {state['legs']} legs")
    for answer, meta_info in state["answers"]:
        print(f"  {answer} ({meta_info['cached_tokens']} of {meta_info['prompt_tokens']} prompt tokens were cached)")
