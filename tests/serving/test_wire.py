"""Both ends of the wire, with a stand-in for Ray that delays, cancels and loses calls at random."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError, RayTaskError

from serve_app.errors import Fault, RequestError
from serve_app.events import Compiled, Failure, Start, Token, Update, is_last
from serve_app.messages import Grammar, Options, RowSpec
from serve_app.serving.wire import job as jobs
from serve_app.serving.wire import link as links
from serve_app.serving.wire.job import Job
from serve_app.serving.wire.link import Lost, ModelLink
from serve_app.serving.wire.queue import Queue
from serve_app.serving.wire.streams import EventStreams
from serve_app.settings.server import Limits

TOKENS = 3


class Replica:
    """Each row gets the tokens 0, 1 and 2, unless its prompt says otherwise."""

    def __init__(self, ray):
        self.ray, self.rows, self.calls = ray, set(), set()
        self.streams = EventStreams(self, 0, 1)

    def submit(self, requests, sink):
        if any(request.prompt == "raise" for request in requests):
            raise KeyError("/secret")
        for request in requests:
            self.rows.add(request.id)
            self.ray.spawn(self._generate(request, sink))

    def cancel(self, request_ids):
        self.rows -= set(request_ids)

    async def _generate(self, request, sink):
        self.ray.started[request.prompt] += 1
        while request.prompt == "endless" and request.id in self.rows:
            sink([Update(request.id, Token(0, ""), "", Start("", 1, None), None)])
            await asyncio.sleep(0.001)
        for index in range(TOKENS):
            await self.ray.pause()
            if request.prompt == "compile, then kill":
                sink([Compiled(request.id)])
            if "kill" in request.prompt:
                await asyncio.sleep(0.01)
                return self.ray.kill(self)
            if request.id not in self.rows or (request.prompt == "fail" and index):
                sink([Failure(request.id, RequestError("It failed.", Fault.GENERATION))])
                break
            start, finish = Start("", 1, None), "length" if index == TOKENS - 1 else None
            sink([Update(request.id, Token(index, ""), "", start, finish)])
        self.rows.discard(request.id)


class Ray:
    """As much of a DeploymentHandle as the link uses."""

    def __init__(self, seed):
        self.random, self.tasks, self.started = random.Random(seed), set(), Counter()
        self.replicas = [Replica(self), Replica(self)]

    def spawn(self, work):
        self.tasks.add(task := asyncio.create_task(work))
        return task

    async def pause(self):
        for _ in range(self.random.choice([0, 1, 3, 20])):
            await asyncio.sleep(0)

    def kill(self, replica):
        if replica in self.replicas:
            self.replicas[self.replicas.index(replica)] = Replica(self)
        for task, queue in replica.calls:
            queue.put_nowait(ActorDiedError())
            task.cancel()

    def options(self, **_):
        return self

    def broadcast(self, _, request_ids):
        async def results_async():
            for replica in self.replicas:
                replica.cancel(request_ids)

        return SimpleNamespace(results_async=results_async)

    def remote(self, group):
        ray, replica, queue = self, self.random.choice(self.replicas), asyncio.Queue()

        async def serve():
            await self.pause()
            replies = replica.streams.run(group)
            try:
                async for reply in replies:
                    queue.put_nowait(reply)
                queue.put_nowait(None)
            except KeyError as error:
                queue.put_nowait(RayTaskError("generate", "", error))
            finally:
                await replies.aclose()

        async def cancel():
            await self.pause()
            await self.pause()
            task.cancel()

        class Replies:
            async def __aiter__(self):
                while (reply := await queue.get()) is not None:
                    await ray.pause()
                    if isinstance(reply, Exception):
                        raise reply
                    yield reply

            def cancel(self):
                ray.spawn(cancel())

        replica.calls.add((task := self.spawn(serve()), queue))
        return Replies()

    async def settle(self, link):
        async with asyncio.timeout(30):
            while not all(task.done() for task in self.tasks | link._tasks):
                await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(jobs, "RETRY_AFTER_S", 0)
    monkeypatch.setattr(links, "_GATHER_CANCELS_S", 0)


def start_job(link, requests):
    async def enqueue(request):
        link.send([request])
        return 1

    job = Job("job", requests, link, enqueue, Queue(Limits()).enter("", len(requests)), 2)
    job.start()
    return job


@pytest.mark.parametrize("seed", range(150))
def test_each_row_ends_exactly_once(seed):
    async def run():
        ray, choose = Ray(seed), random.Random(seed)
        link, received, abandoned = ModelLink(ray), {}, {}
        for _ in range(25):
            action = choose.choices(["send", "abandon", "kill"], [6, 4, 1])[0]
            if action == "send":
                prompts = choose.choices(
                    ["ok", "fail", "raise"], [12, 2, 1], k=choose.randint(1, 2)
                )
                requests = [RowSpec(prompt) for prompt in prompts]
                for request in requests:
                    link.expect(request, received.setdefault(request.id, []).append)
                link.send(requests)
            elif action == "abandon" and received:
                request_id = choose.choice(list(received)[-3:])
                link.abandon([request_id])
                abandoned.setdefault(request_id, len(received[request_id]))
            elif action == "kill":
                ray.kill(choose.choice(ray.replicas))
            await ray.pause()
        await ray.settle(link)

        for request_id, events in received.items():
            ends = [isinstance(event, Lost) or is_last(event) for event in events]
            ids = [event.token.id for event in events if isinstance(event, Update)]
            assert (ids, any(ends[:-1])) == (list(range(len(ids))), False)
            assert len(events) == abandoned[request_id] if request_id in abandoned else ends[-1]
        assert (link._rows, link._calls, link._unanswered) == ({}, set(), {})
        assert not any(each.rows or each.streams._buffers for each in ray.replicas)

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(10))
def test_a_draining_replica_stops_the_rows_of_a_client_that_left(seed):
    async def run():
        ray, events = Ray(seed), []
        ray.replicas.pop()
        link, request = ModelLink(ray), RowSpec("endless")
        link.expect(request, events.append)
        link.send([request])
        stays = start_job(link, [RowSpec("ok")])
        while not events:
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)
        draining = ray.replicas.pop()  # Ray's handle no longer knows it
        link.abandon([request.id])
        await ray.settle(link)
        assert (draining.rows, stays.finished()) == (set(), True)

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(100))
def test_a_client_that_leaves_costs_no_other_request_a_retry(seed):
    async def run():
        ray = Ray(seed)
        link, stays = ModelLink(ray), []
        for _ in range(6):
            leaves = start_job(link, [RowSpec("ok")])
            await ray.pause()
            stays.append(start_job(link, [RowSpec("ok")]))
            await ray.pause()
            leaves.close()
        await ray.settle(link)
        assert [(job.finished(), job._rows[0].retries_left) for job in stays] == [(True, 2)] * 6

    asyncio.run(run())


@pytest.mark.parametrize(
    ("request_", "fault", "starts"),
    [
        (RowSpec("raise"), Fault.GENERATION, 0),
        (RowSpec("kill"), Fault.UNAVAILABLE, 3),
        (
            RowSpec("compile, then kill", Options(grammar=Grammar("regex", "a"))),
            Fault.UNAVAILABLE,
            3,
        ),
        (RowSpec("kill", Options(grammar=Grammar("regex", "a"))), Fault.GENERATION, 1),
    ],
    ids=[
        "an exception is no lost replica",
        "a loss is retried",
        "with a grammar too",
        "unless it was compiling",
    ],
)
def test_what_is_tried_again(request_, fault, starts):
    async def run():
        ray = Ray(0)
        job = start_job(ModelLink(ray), [request_])
        with pytest.raises(RequestError) as caught:
            await job.wait_until(job.finished)
        assert (caught.value.fault, ray.started[request_.prompt]) == (fault, starts)
        assert "secret" not in caught.value.message

    asyncio.run(run())


@pytest.mark.parametrize(
    ("versions", "answered"), [("aabbbb", "bbb"), ("abaabaaba", "aba")], ids=["once", "for good"]
)
def test_rows_start_again_if_their_adapter_is_replaced_between_them(versions, answered):
    async def run():
        receivers, coming = {}, iter(versions)
        link = SimpleNamespace(
            expect=lambda spec, receive: receivers.update({spec.id: receive}),
            abandon=lambda ids: [receivers.pop(each) for each in ids],
            spawn=asyncio.create_task,
        )

        async def enqueue(spec):
            start = Start("policy", 1, None, version=next(coming))
            if spec.id in receivers:
                receivers[spec.id](Update(spec.id, Token(0, ""), "", finish="length", start=start))
            return 1

        job = Job("job", [RowSpec("ok")] * 3, link, enqueue, Queue(Limits()).enter("", 3), 0)
        job.start()
        await job.wait_until(job.finished)
        return "".join(result.start.version for result in job.results())

    assert asyncio.run(run()) == answered
