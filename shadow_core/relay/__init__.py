"""The relay: it holds the sockets of KV events, so that subscribers outlive an engine."""
