"""The app of the steps benchmark."""

import time

import sooner

app = sooner.App()


@sooner.step
def work(n: int) -> int:
    return n


@app.task
def count(steps: int) -> float:
    began = time.perf_counter()
    for n in range(steps):
        assert work(n) == n
    return time.perf_counter() - began


@app.task
def listen() -> float:
    sooner.receive("go")
    return time.time()


@app.task
def talk(events: int, rate: int) -> None:
    began = time.monotonic()
    for n in range(events):
        time.sleep(max(0.0, began + n / rate - time.monotonic()))
        sooner.current_job().emit(time.time())


@app.task
def short(n: int = 0) -> int:
    return n


@sooner.step
def split(children: int) -> list[sooner.Job[int]]:
    return short.enqueue_many([(n,) for n in range(children)])


@app.task
def spawn(steps: int) -> None:
    for _ in range(steps):
        split(1)


@app.task
def parent(children: int) -> int:
    return sum(sooner.join(split(children)))


@sooner.step
def reply(history: list[dict[str, str]]) -> str:
    sooner.current_job().emit("answered")
    return f"{len(history):08}" * 128


@app.task
def chat(turns: int) -> None:
    history = []
    for _ in range(turns):
        history.append({"role": "user", "content": sooner.receive("say")})
        history.append({"role": "assistant", "content": reply(history)})
