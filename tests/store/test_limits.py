"""Every limit holds on the store, whatever is claimed, ended and held, and in whatever order."""

import json
import random
from collections import Counter, defaultdict

import pytest
from msgspec.structs import replace

from sooner.core.limits import CATCH_UP, LimitRule
from sooner.store.jobs.claims import ClaimRequest
from tests.store.driver import Driver, at_once, job

TENANTS = ["", "a", "b"]


def random_limits(rng):
    """Rates are slow, so that the time that the test itself takes refills next to nothing."""
    rules = [
        LimitRule("slots", rng.randint(1, 3), per_tenant=rng.random() < 0.5),
        LimitRule("tokens", None, rng.choice([0.02, 0.1]), 10, per_tenant=rng.random() < 0.5),
        LimitRule("paced", rng.choice([None, 2]), 0.02, per_tenant=rng.random() < 0.5),
    ]
    slots, tokens, paced = rules
    costed = replace(tokens, costed=True)
    return {"one": [slots, costed], "two": [costed], "three": [slots, tokens], "four": [paced]}


@pytest.mark.parametrize("seed", range(2))
def test_no_claim_goes_beyond_a_limit(store, seed):
    rng, driver = random.Random(seed), Driver(store)
    limits, workers = random_limits(rng), [driver.worker, driver.register()]
    rules = {rule.name: rule for own in limits.values() for rule in own}
    jobs = {}
    for number in range(40):
        task, tenant, cost = rng.choice(list(limits)), rng.choice(TENANTS), rng.randint(0, 10)
        new = job(str(number), task=task, tenant=tenant, costs=json.dumps({"tokens": cost}))
        spends = {rule.key(tenant): cost if rule.costed else 1 for rule in limits[task]}
        jobs[new.id] = new, spends
    store.enqueue([new for new, _ in jobs.values()])
    running, starts, held, skipped = [], defaultdict(list), defaultdict(float), 0.0

    def now():
        return driver.now() + skipped

    def claim(worker):
        lines = driver.lines(rng.randint(1, 4))
        rng.shuffle(lines)
        request = ClaimRequest(worker, limited=lines, limits=limits)
        return lambda: store.claims.claim(request).claims

    for _ in range(400):
        if not (driver.lines(1) or running):
            break
        if rng.random() < 0.15:
            rule, seconds = rng.choice(list(rules.values())), rng.uniform(10, 200)
            tenant = rng.choice([None, "a"]) if rule.per_tenant else None
            held[rule.name, tenant] = max(held[rule.name, tenant], now() + seconds)
            store.limits.hold(rule.name, seconds, tenant)
        before, claims, after = now(), at_once(*map(claim, workers)), now()
        for each in claims[0] + claims[1]:
            running.append(each)
            new, spends = jobs[each.id]
            for key, cost in spends.items():
                assert after >= max(held[key[0], None], held[key[0], new.kind.tenant])
                starts[key].append((before, after, cost))
        for (name, _), count in Counter(key for c in running for key in jobs[c.id][1]).items():
            assert count <= (rules[name].concurrency or count)
        rng.shuffle(running)
        ending = rng.randint(0, len(running))
        driver.end(running[:ending], *rng.choice([("succeeded",)] * 4 + [("failed", 0.0)]))
        del running[:ending]
        driver.wait(seconds := rng.uniform(0, 60))
        skipped += seconds

    assert driver.counts() == {"succeeded": len(jobs)}
    for (name, _), own in starts.items():
        for first in range(len(own)) if (rate := rules[name].rate) else ():
            spent = 0
            for _, until, cost in own[first:]:
                spent += cost
                assert spent <= (rules[name].burst or 1) + rate * (until - own[first][0] + CATCH_UP)
