"""Stands in for docker: `run` executes the entry point on the host, with mounts and variables translated."""

import json
import os
import sys
from pathlib import Path

SWITCHES = ("--rm", "-it")


def run(words):
    options = []
    while words[0].startswith("-"):
        options.append((words.pop(0), None) if words[0] in SWITCHES else (words.pop(0), words.pop(0)))
    with Path(os.environ["FAKE_STATE"], "containers.jsonl").open("a") as record:
        print(json.dumps(options), file=record)
    mounts = {value.split(":")[1]: value.split(":")[0] for option, value in options if option == "--volume"}
    env = dict(os.environ)
    for name, equals, value in (value.partition("=") for option, value in options if option == "--env"):
        if equals:
            paths = [mounts.get(path, path) for path in value.split(":")]
            env[name] = ":".join([*paths, env[name]] if name == "PYTHONPATH" else paths)
    given = dict(options)
    uuids = json.loads(given.get("--gpus", '""')).removeprefix("device=")
    env["CUDA_VISIBLE_DEVICES"] = ",".join(uuid.removeprefix("GPU-")[0] for uuid in uuids.split(",") if uuid)
    # The server listens on every address of its container, of which only the published one is reachable.
    entry = [given["--entrypoint"]] if "--entrypoint" in given else ["vllm", "serve"]
    command = [*entry, *("127.0.0.1" if word == "0.0.0.0" else word for word in words[1:])]
    os.execvpe(command[0], command, env)


match sys.argv[1:]:
    case ["run", *words]:
        run(words)
    case ["image", "inspect", *_]:
        print("sha256:" + "0" * 64)
    case ["logs", _]:
        print(Path("vllm.log").read_text(), file=sys.stderr)
    case ["rm" | "ps" | "network", *_]:
        pass
    case words:
        sys.exit(f"The fake docker does not know {words}")
