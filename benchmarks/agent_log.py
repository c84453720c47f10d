"""Does `learn` foretell what `serve` gains on an agent's traffic? python benchmarks/agent_log.py MODEL OUT

An agent with tools works through tasks against a server, and each request is logged. `learn` reads that log.
Then the agent takes new tasks, and each request goes to a plain server and to one with the bundle, in turns.
The tasks and the shop are model-written. Stages whose results are in OUT are not run again.
"""

import argparse
import json
import random
import shlex
import socket
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from leadout.pipeline.bench import Lap, Ratio, speed_ratio

AGENTS = 12
"""At work at once while the log is written."""
SYSTEM = "You assist the staff of a bicycle shop. Look facts up with the tools, then answer briefly."
GOODS = ["inner tube", "tyre", "chain", "cassette", "brake pad", "helmet"]
GOODS += ["glove", "lock", "light", "pump", "saddle", "bottle"]
CUSTOMERS = ["Ines Duarte", "Tom Achterberg", "Mei Okafor", "Rafael Lund", "Sana Petrov"]
HANDBOOK = {
    "returns": "Unused goods come back within 30 days, with the receipt. Worn helmets never do.",
    "warranty": "Frames are covered for five years and parts for two. Wear is not covered.",
    "delivery": "Monday to Friday, inland only. It costs 5 euros, and is free above 60.",
    "repairs": "A standard service takes two days. Punctures are mended the same day.",
    "discounts": "Students get 10% off goods. We match a local rival's price on the same item.",
    "gift cards": "They last three years, and cannot be changed for cash.",
}


def get_order(number):
    """Look up an order by its number."""
    dice = random.Random(str(number))
    state = dice.choice(["paid", "packed", "with the courier Velopost", "delivered", "delayed"])
    item, count = get_stock(dice.choice(GOODS)), dice.randint(1, 4)
    goods = {"item": item["item"], "quantity": count, "total_euros": count * item["price_euros"]}
    return {"order": number, "customer": dice.choice(CUSTOMERS), "status": state, **goods}


def get_stock(item):
    """The price of an item, and how many are in stock."""
    if not (known := next((name for name in GOODS if name in str(item).lower()), None)):
        return {"error": "no such item", "items": GOODS}
    dice = random.Random(known)
    return {"item": known, "in_stock": dice.randint(0, 40), "price_euros": dice.randint(4, 70)}


def read_handbook(topic):
    """The shop's rules on returns, warranty, delivery, repairs, discounts or gift cards."""
    found = {name: rule for name, rule in HANDBOOK.items() if name[:4] in str(topic).lower()}
    return found or {"error": "no such topic", "topics": list(HANDBOOK)}


def open_ticket(summary):
    """Pass a problem on to the right colleague."""
    return {"ticket": zlib.crc32(str(summary).encode()) % 9000, "status": "open"}


TOOLS = {tool.__name__: tool for tool in (get_order, get_stock, read_handbook, open_ticket)}


def offer(tool):
    argument = tool.__code__.co_varnames[0]
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    function = {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}
    return {"type": "function", "function": function}


def result_of(call):
    try:
        return TOOLS[call["name"]](**json.loads(call["arguments"]))
    except (TypeError, ValueError):
        return {"error": "wrong arguments"}


def work(task, send, arguments):
    """The tool loop. `send` takes a body and returns the reply's choice."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task}]
    for turn in range(arguments.turns):
        body = {
            "model": "agent",
            "messages": messages,
            "tools": list(map(offer, TOOLS.values())),
            "temperature": arguments.temperature,
            "seed": zlib.crc32(f"{task} {turn}".encode()),
            "max_tokens": arguments.max_tokens,
            "thinking_budget_tokens": arguments.thinking_budget,
            "return_token_ids": True,
        }
        if arguments.force_call and not turn:
            body["tool_choice"] = "required"
        message = send(body)["message"]
        if not (calls := message.get("tool_calls")):
            return
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result_of(call["function"]))}
            for call in calls
        ]
        messages = [*messages, message, *results]


def leadout(verb, arguments, *more):
    return [
        sys.executable,
        "-m",
        "leadout",
        verb,
        arguments.model,
        *shlex.split(arguments.options),
        *map(str, more),
    ]


@contextmanager
def serving(arguments, drafter, name):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = leadout(
        "serve", arguments, "--port", port, "--name", "agent", "--drafter", drafter, "--context", 4096
    )
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False)
    with (
        (arguments.out / f"{name}.err").open("w") as log,
        client,
        subprocess.Popen(command, stderr=log) as server,
    ):
        try:
            while not is_up(client):
                if server.poll() is not None:
                    sys.exit(f"the server did not start; see {log.name}")
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()


def is_up(client):
    with suppress(httpx.TransportError):
        return client.get("/v1/models").is_success
    return False


def complete(client, body):
    return client.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"][0]


def timed(client, body):
    """By the server's own clock from the first token to the last, which is what `learn` reports."""

    def seconds_a_token():
        lines = client.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("leadout_token_seconds_sum"))

    before, began = seconds_a_token(), time.perf_counter()
    choice = complete(client, body)
    whole, decoded = time.perf_counter() - began, len(choice["token_ids"]) - 1
    return choice, (decoded, decoded * (seconds_a_token() - before), whole)


def write_log(tasks, path, arguments):
    rows = []

    def send(body):
        choice = complete(client, body)
        rows.append({"url": "/v1/chat/completions", "body": body, "response": {"choices": [choice]}})
        return choice

    with serving(arguments, "history", "logging") as client, ThreadPoolExecutor(AGENTS) as agents:
        for number, _ in enumerate(agents.map(lambda task: work(task, send, arguments), tasks), 1):
            print(f"logged task {number} of {len(tasks)}", file=sys.stderr)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def compare(tasks, bundle, arguments):
    """A lap for each task, of the plain server and of the drafting one."""
    laps, timings = ([], []), []

    def send(body):
        order = (1, 0) if (len(laps[0]) + len(timings)) % 2 else (0, 1)
        answers = {side: timed(servers[side], body) for side in order}
        if answers[0][0]["token_ids"] != answers[1][0]["token_ids"]:
            sys.exit("the two servers gave different tokens")
        timings.append((answers[0][1], answers[1][1]))
        return answers[0][0]

    with serving(arguments, "none", "plain") as plain, serving(arguments, bundle, "drafted") as drafted:
        servers = plain, drafted
        for number, task in enumerate(tasks, 1):
            timings.clear()
            work(task, send, arguments)
            for side, turns in zip(laps, zip(*timings, strict=True), strict=True):
                side.append(Lap(*map(sum, zip(*turns, strict=True))))
            print(f"compared task {number} of {len(tasks)}", file=sys.stderr)
    return laps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", type=int, default=45, help="how many to log; 25 or more give an interval")
    parser.add_argument("--new", type=int, default=15, help="how many others to serve")
    parser.add_argument("--minutes", type=float, default=20, help="for learn")
    parser.add_argument("--turns", type=int, default=3, help="the most requests in a task")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--thinking-budget", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--force-call", action="store_true", help="begin each task with a call")
    parser.add_argument("--options", default="", help="for both serve and learn, such as '--threads 2'")
    arguments = parser.parse_args()
    tasks = Path(__file__).with_name("agent_tasks.txt").read_text().splitlines()
    if min(arguments.tasks, arguments.new) < 1 or arguments.tasks + arguments.new > len(tasks):
        parser.error(f"--tasks and --new share {len(tasks)} tasks")
    random.Random(0).shuffle(tasks)
    arguments.out.mkdir(parents=True, exist_ok=True)
    log, summary, run = (arguments.out / name for name in ("requests.jsonl", "learned.json", "run"))

    if not log.exists():
        write_log(tasks[: arguments.tasks], log, arguments)
    if not summary.exists():
        command = leadout("learn", arguments, log, "--out", run, "--minutes", arguments.minutes, "--json")
        summary.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    plain, drafted = compare(tasks[-arguments.new :], run / "drafter", arguments)

    said = [json.loads(row)["response"]["choices"][0]["message"] for row in log.read_text().splitlines()]
    calling, thinking = (
        sum(bool(one.get(key)) for one in said) for key in ("tool_calls", "reasoning_content")
    )
    learned = json.loads(summary.read_text())
    [standing] = [one for one in learned["benchmark"]["standings"] if one["name"] == learned["delivered"]]
    foretold, served = Ratio(**standing["speed_up"]), speed_ratio(drafted, plain)
    whole = sum(lap.total_seconds for lap in plain) / sum(lap.total_seconds for lap in drafted)
    print(f"log: {len(said)} requests; {calling} replies call a tool, and {thinking} think")
    print(
        f"learn: {foretold} with {standing['name']}, on {learned['benchmark']['prompts']} held-out requests"
    )
    print(f"serve: {served} on {len(plain)} new tasks, with identical tokens; {whole:.2f}x with prefill")
    if not foretold.interval:
        sys.exit("learn held out too few conversations for an interval; log more --tasks")
    low, high = foretold.interval
    print(f"the served speed-up is {'within' if low <= served.value <= high else 'OUTSIDE'} learn's interval")


if __name__ == "__main__":
    main()
