"""The remote tier, and a connection for each kind of server.

tier.py                  the tier, which makes its connection and replaces one that has failed
connection.py            what a connection is; keys.py says where its objects are
tls.py                   why a handshake failed
valkey.py                through the server's own client
mooncake.py              the same; mooncake_setup.py starts it, and mooncake_direct.py moves bytes
s3.py                    the same; s3_client.py sends its requests, and s3_errors.py words refusals
files.py                 folders that hosts share
adapter.py               through any of LMCache's L2 adapters
catalog.py               a purge by listing keys, which each *_catalog.py does for its server
"""

from lmcache_ascend.store.tiers.remote.tier import RemoteTier

__all__ = ["RemoteTier"]
