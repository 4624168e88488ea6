"""Serves the carried model with the command given, asks it through the official SDK, and prints what it saw."""

import json
import subprocess
import sys

import openai


def main(request, *baton):
    with subprocess.Popen([*baton, "serve", "/media/smol", "--slices", "3"], stdout=subprocess.PIPE, text=True) as node:
        try:
            assert "is ready" in node.stdout.readline()
            status = json.loads(subprocess.check_output([*baton, "status", "--json"]))
            key = subprocess.check_output([*baton, "key"], text=True).strip()
            client = openai.OpenAI(base_url=f"{status['url']}/v1", api_key=key)
            chunks = client.chat.completions.create(**json.loads(request), stream=True)
            pieces = [choice.delta.content for chunk in chunks for choice in chunk.choices if choice.delta.content]
        finally:
            node.terminate()
    print(json.dumps({"slices": status["deployments"][0]["slices"], "pieces": pieces}))


if __name__ == "__main__":
    main(*sys.argv[1:])
