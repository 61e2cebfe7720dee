import hashlib

BLOCK = 4  # tokens
KEY = 0x5EED


def step(state, token, key=KEY):
    digest = hashlib.blake2b(f"{key} {state} {token}".encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def tokenize(prompt):
    return list(prompt.encode())


def detokenize(tokens):
    return "".join(f" w{token}" for token in tokens)


def choose(state, choice):
    return (state + choice) % 1000


def expected(prompt, count, choice=0, key=KEY):
    """What an unbroken engine answers."""
    state, tokens = 0, []
    for token in tokenize(prompt):
        state = step(state, token, key)
    for _ in range(count):
        tokens.append(choose(state, choice))
        state = step(state, tokens[-1], key)
    return detokenize(tokens)
