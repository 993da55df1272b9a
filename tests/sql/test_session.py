import asyncio

import pytest

from rollmill.core.errors import InfrastructureError
from rollmill.environments.sql.environment import REMINDER
from support.shop import ENDLESS, sql_task


def play(environment, task, *replies):
    async def episode():
        async with environment.session(task) as session:
            return [await session.step(reply) for reply in replies], await session.answer()

    return asyncio.run(episode())


@pytest.mark.parametrize(
    "final", ["Final SQL query:\n```sql\n{}\n```", "<answer>{}</answer>", "<sql>{}</sql>"]
)
def test_an_agent_explores_then_submits(shop, environment, final):
    grader, task = environment(), sql_task(shop, "SELECT count(*) FROM item")
    replies = ["Let me look.", "```sql\nSELECT nope\n```", "```sql\nSELECT max(id) AS top FROM item\n```"]
    steps, answer = play(grader, task, *replies, final.format("SELECT 4"))
    assert [(step.action, step.observation) for step in steps] == [
        (None, REMINDER),
        ("SELECT nope", "Error: no such column: nope"),
        ("SELECT max(id) AS top FROM item", "OK. Result rows (preview): top\n4\n(1 row)"),
        ("SELECT 4", None),
    ]
    assert grader.grade([(task, answer)])[0].correct


def test_observations_do_not_depend_on_the_gold(shop, environment):
    replies = [
        "```sql\nSELECT 1\n```",
        "Or:\n```sql\nSELECT 2\n```",
        "Hmm.",
    ]
    right, broken = (play(environment(), sql_task(shop, gold), *replies) for gold in ("SELECT 1", "nonsense"))
    assert right == broken
    assert right[1] == "SELECT 2"  # never submitted, so the latest query stands
    assert all(step.observation for step in right[0])


def test_an_endless_query_holds_up_no_other_episode_and_ends_on_close(shop, environment, workers):
    grader = environment()

    async def explore(sql):
        async with grader.session(sql_task(shop, "SELECT 1")) as session:
            return await session.step(f"```sql\n{sql}\n```")

    async def both():
        endless = asyncio.create_task(explore(ENDLESS))
        await asyncio.sleep(0)
        assert (await explore("SELECT 7")).observation.startswith("OK.")
        assert not endless.done()
        grader.close()
        with pytest.raises(InfrastructureError):
            await endless

    asyncio.run(both())
    assert not workers()


def test_only_what_shapes_observations_is_in_an_episodes_key(environment):
    usual = environment().episode_settings()
    assert environment(rule="spider", jobs=4, timeout_s=30).episode_settings() == usual
    assert usual not in (
        environment(timeout_s=1).episode_settings(),
        environment(preview="pandas").episode_settings(),
    )
