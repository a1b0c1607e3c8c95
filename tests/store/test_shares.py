"""A tenant's ready job is always found, whatever a worker believed when it closed the share."""

from sooner.store.jobs.kinds import kind_id


def close_all(store, now):
    groups = [kind_id(group) for group in store.shares.open_groups(1)]
    shares = store.shares.least_served(groups, 10)
    store.shares.close({(s.tenant, s.group_id, s.version): None for s in shares}, now)


def test_a_share_that_is_taken_for_empty_opens_again_if_it_has_jobs(jobs, store):
    jobs.add("a", tenant="acme")
    close_all(store, jobs.now())
    assert store.shares.open_groups(1)
    jobs.drain()
    close_all(store, jobs.now())
    assert not store.shares.open_groups(1)


def test_pruning_opens_an_idle_share_that_has_jobs_and_drops_the_rest(jobs, store):
    jobs.add("done", tenant="gone")
    jobs.drain()
    jobs.add("a", tenant="acme")
    close_all(store, 0.0)
    jobs.query("DELETE FROM sooner.arrival")
    assert not store.shares.open_groups(1)
    jobs.prune()
    assert store.shares.open_groups(1)
    assert jobs.query("SELECT tenant, state FROM sooner.share") == [("acme", "open")]
