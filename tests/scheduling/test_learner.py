import json
import random
import uuid

import msgspec
import pytest

from sooner.core.kinds import Kind
from sooner.scheduling.auto.arguments import NOTHING, read_all
from sooner.scheduling.auto.learner import Learner
from sooner.scheduling.auto.recipe import LABELS, SIZE_BINS, Recipe
from sooner.scheduling.policies import Settings
from sooner.traces.simulation.hinter import Hinter
from sooner.traces.simulation.simulator import simulate

TASK = Kind("default", 0, "render")
COSTS = {"draft": 0.1, "normal": 1.0, "poster": 10.0}


def call(rng, number):
    return {
        "id": 5000 + number,
        "sent": 1.8e9 + number + rng.random() * 3,
        "day": f"2031-01-{1 + number // 100:02}",
        "token": str(uuid.UUID(int=rng.getrandbits(128))),
        "notify": rng.random() < 0.5,
        "note": "n" * rng.randrange(40),
        "lucky": rng.randrange(1000),
        "mode": rng.choice(list(COSTS)),
        "plan": rng.choice([7, 8, 9]),
        "pages": int(2 ** rng.uniform(0, 8)),
        "scale": 2 ** rng.uniform(-9, -2),
        "text": "x" * int(2 ** rng.uniform(4, 10)),
        "items": [0] * int(2 ** rng.uniform(0, 6)),
        "options": {
            "box": [rng.choice([1, 4, 16]), rng.choice([1, 4, 16])],
            "fast": rng.random() < 0.5,
        },
    }


def teach(cost, jobs=500, learner=None, seed=0, call=call):
    rng, learner = random.Random(seed), learner or Learner(Recipe(), seed)
    for number in range(jobs):
        args = call(rng, number)
        learner.add(
            TASK, read_all(json.dumps(args)), cost(args) * rng.lognormvariate(0, 0.2), number
        )
        if learner.due:
            learner.review()
    return learner


def followed(learner):
    return {str(term) for term in learner.recipe.terms}


def kind_of(recipe, args, kind=TASK):
    readings = read_all(json.dumps(args))
    return recipe.hinted(kind, lambda path: readings.get(path, NOTHING))


@pytest.mark.parametrize(
    ("cost", "terms"),
    [
        (lambda a: COSTS[a["mode"]], {"mode"}),
        (lambda a: {7: 5, 8: 0.1, 9: 1}[a["plan"]], {"plan"}),
        (lambda a: a["pages"], {"pages"}),
        (lambda a: 1 / a["pages"] * 100, {"pages"}),
        (lambda a: a["scale"] * 100, {"scale"}),
        (lambda a: len(a["text"]), {"the length of text"}),
        (lambda a: len(a["items"]), {"the length of items"}),
        (lambda a: 1 if a["options"]["fast"] else 9, {"options.fast"}),
        (
            lambda a: a["options"]["box"][0] * a["options"]["box"][1],
            {"options.box[0]", "options.box[1]"},
        ),
        (lambda a: COSTS[a["mode"]] * a["pages"], {"mode", "pages"}),
    ],
)
def test_it_finds_what_run_time_follows_among_decoys(cost, terms):
    learner = teach(cost)
    assert followed(learner) == terms
    assert learner.recipe.explains > 0.85


@pytest.mark.parametrize("seed", range(5))
def test_noise_gives_no_hints(seed):
    noise = random.Random(-1 - seed)
    recipe = teach(lambda a: noise.lognormvariate(0, 1.5), seed=seed).recipe
    assert kind_of(recipe, call(noise, 0)) == TASK
    assert recipe.sentence().startswith("Run time follows none of the arguments")


def test_ids_and_timestamps_get_no_credit_for_a_drift():
    assert not followed(teach(lambda a: 1.01 ** (a["id"] - 5000)))


def test_it_follows_a_change_within_a_few_hundred_jobs():
    learner = teach(lambda a: COSTS[a["mode"]], jobs=1500)
    assert followed(teach(lambda a: a["pages"] / 16, 400, learner, seed=1)) == {"pages"}


def test_it_gives_up_hints_that_have_stopped_helping():
    learner, noise = teach(lambda a: COSTS[a["mode"]], jobs=300), random.Random(9)
    assert not followed(teach(lambda a: noise.lognormvariate(0, 1), 1500, learner, seed=1))


def test_a_steady_rule_keeps_its_recipe_across_a_restart():
    recipe = teach(lambda a: COSTS[a["mode"]]).recipe
    stored = msgspec.json.decode(msgspec.json.encode(recipe), type=Recipe)
    again = teach(lambda a: COSTS[a["mode"]], learner=Learner(stored, 5), seed=1).recipe
    assert (again.terms, again.generation, again.salt) == (
        recipe.terms,
        recipe.generation,
        recipe.salt,
    )


def test_the_share_explained_is_the_true_one():
    noise = random.Random(3)  # the variances of log run time are 1 and 0.96 + 0.04

    def cost(args):
        return 2.718 ** (1 if args["notify"] else -1) * noise.lognormvariate(0, 0.98)

    assert teach(cost, jobs=1500).recipe.explains == pytest.approx(0.5, abs=0.05)


def test_a_new_recipe_comes_with_the_histories_of_the_kinds_that_producers_will_make():
    rng, learner = random.Random(0), Learner(Recipe(), 0)
    calls = [call(rng, number) for number in range(300)]
    for number, args in enumerate(calls):
        learner.add(TASK, read_all(json.dumps(args)), COSTS[args["mode"]] * args["pages"], number)
    histories = learner.review()
    assert set(histories) == {kind_of(learner.recipe, args) for args in calls}
    for args in calls:
        assert (
            0.5
            < histories[kind_of(learner.recipe, args)].mean / COSTS[args["mode"]] / args["pages"]
            < 2
        )


def test_kinds_are_bounded_whatever_the_arguments():
    recipe = teach(lambda a: COSTS[a["mode"]] * a["pages"]).recipe
    odd = [None, [], {"a": 1}, "", -5, 10**400, 1e-300, True]
    calls = [{"mode": str(n), "pages": 2.0 ** (n % 97)} for n in range(9000)]
    kinds = {
        kind_of(recipe, args) for args in [*calls, {}, *({"mode": v, "pages": v} for v in odd)]
    }
    assert len({kind.label for kind in kinds}) <= LABELS
    assert {kind.size_bin for kind in kinds} <= set(range(SIZE_BINS))


def test_a_label_of_the_users_stays():
    recipe = teach(lambda a: COSTS[a["mode"]] * a["pages"]).recipe
    own = TASK._replace(label="acme")
    kind = kind_of(recipe, {"mode": "draft", "pages": 100}, own)
    assert kind.label == "acme"
    assert recipe.outdates(own)
    assert not recipe.outdates(kind)


def test_keys_that_are_values_are_never_named():
    def by_account(rng, number):
        return {"ann@example.com": {"n": rng.choice([1, 50])}, "quota": {f"user{number % 9}": 1}}

    learner = teach(
        lambda a: a["ann@example.com"]["n"] * (30 if "user3" in a["quota"] else 1), call=by_account
    )
    stored = msgspec.json.encode(learner.recipe).decode()
    assert "ann" not in stored
    assert "user3" not in stored


def test_the_sentence_names_the_arguments_and_the_share():
    recipe = teach(lambda a: COSTS[a["mode"]] * len(a["text"])).recipe
    share = int(recipe.explains * 100)
    assert recipe.sentence() == (
        f"Run time follows mode and the length of text, which explain {share}% of its variation "
        f"over {recipe.jobs} recent jobs."
    )


@pytest.mark.parametrize("slots", [1, 4])
def test_the_promise_holds_when_what_was_learned_turns_false(slots):
    rng = random.Random(slots)
    modes = rng.choices(["a", "b"], k=1200)
    durations = [(1.0 if (mode == "a") == (n // 300 % 2) else 0.05) for n, mode in enumerate(modes)]
    arrivals = [n // 100 * 45 / slots for n in range(len(modes))]
    kinds = [TASK] * len(modes)
    hinter = Hinter(kinds, [json.dumps({"mode": mode}) for mode in modes])
    auto = simulate(arrivals, durations, kinds, slots, Settings(), hinter=hinter)
    fifo = simulate(arrivals, durations, kinds, slots, Settings("fifo"))
    assert auto != fifo
    for arrival, ours, theirs in zip(arrivals, auto, fifo, strict=True):
        assert ours - arrival <= 2 * (theirs - arrival) + 2 * max(durations)


def test_a_key_that_is_an_id_or_a_token_is_no_field():
    names = ["sha256", "address_line_2", "content-type"]
    values = ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "key_4eC39HqLyjWD", "user_482113", "a@b.c"]
    paths = read_all(json.dumps({"by": dict.fromkeys(names + values, 1)}))
    assert [path[1] for path in paths if path[1:]] == names
