"""What a cache-aware router does with a worker's KV events."""

from collections import Counter

import msgspec
import zmq

from tests.harness import free_port, wait_for

TOPIC = "kv@here"
FIELDS = {
    "BlockStored": "type block_hashes parent_block_hash token_ids block_size lora_id medium",
    "BlockRemoved": "type block_hashes medium",
    "AllBlocksCleared": "type",
}


class Subscriber:
    def __init__(self):
        self.port, self.replay_port = free_port(), free_port()
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.subscribe(TOPIC)
        self._socket.connect(f"tcp://127.0.0.1:{self.port}")
        self.batches = {}  # by number
        self.blocks = {}  # the parent and the tokens of each
        self.offloaded = set()
        self.kinds, self.orphans = Counter(), 0

    def listen(self):
        while self._socket.poll(0):
            _, number, payload = self._socket.recv_multipart()
            self._apply(int.from_bytes(number), payload)
        return self

    def until(self, condition, what="an event"):
        wait_for(lambda: condition(self.listen()), what, 60)

    def _apply(self, number, payload):
        assert all(number > earlier for earlier in self.batches)
        self.batches[number] = payload
        for event in msgspec.msgpack.decode(payload)[1]:
            if isinstance(event, list):  # SGLang 0.5's
                event = dict(zip(FIELDS[event[0]].split(), event, strict=False))
            self.kinds[event["type"]] += 1
            if event["type"] == "AllBlocksCleared":
                self.blocks.clear()
            if event.get("medium") in ("CPU", "CPU_PINNED"):
                is_stored, offloaded = event["type"] == "BlockStored", self.offloaded
                (offloaded.update if is_stored else offloaded.difference_update)(
                    event["block_hashes"]
                )
                continue
            for place, block in enumerate(event.get("block_hashes", ())):
                if event["type"] == "BlockRemoved":
                    self.blocks.pop(block, None)
                    continue
                size, parents = event["block_size"], [event["parent_block_hash"]]
                parent = (parents + event["block_hashes"])[place]
                self.orphans += parent is not None and parent not in self.blocks
                self.blocks[block] = parent, tuple(event["token_ids"][place * size :][:size])

    def cached(self, prompt, size):
        """How many of a prompt's tokens the events say are cached."""
        children = {described: block for block, described in self.blocks.items()}
        block, count = None, 0
        while block := children.get((block, tuple(prompt[count : count + size]))):
            count += size
        return count

    def replayed(self, first, with_topic=True):
        with zmq.Context.instance().socket(zmq.DEALER) as asker:
            asker.setsockopt(zmq.LINGER, 0)
            asker.setsockopt(zmq.RCVTIMEO, 60_000)
            asker.connect(f"tcp://127.0.0.1:{self.replay_port}")
            asker.send_multipart([b"", first.to_bytes(8)])
            batches, end = {}, [b""] * (1 + with_topic) + [b"\xff" * 8, b""]
            while (frames := asker.recv_multipart()) != end:
                assert frames[:-2] == [b"", *[TOPIC.encode()] * with_topic]
                batches[int.from_bytes(frames[-2])] = frames[-1]
        return batches
