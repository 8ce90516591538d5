import asyncio
import random
import socket


async def test_a_watch_ends_at_whichever_moment_of_a_refused_connection_it_is_cancelled(cluster):
    """A router waits for these tasks before it exits. About one try in a hundred meets the refusal as it arrives."""
    router, rng = await cluster.add_router(), random.Random(0)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        for _ in range(800):
            task = router.add_worker(f"127.0.0.1:{not_listening.getsockname()[1]}")
            for _ in range(rng.randrange(1, 150)):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task], timeout=30)
            assert task.cancelled()
