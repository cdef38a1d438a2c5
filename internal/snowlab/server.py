"""Serves fakesnow on loopback until standard input ends, and prints the port.

The emulator is as it comes, with one more route: the part of Snowflake's SQL API that reads rows.
"""

import logging
import os
import socket
import sys
import threading

os.environ["SNOWFLAKE_DISABLE_MINICORE"] = "true"

import uvicorn
from fakesnow.server import app, shared_fs
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse


def query(request):
    connection = shared_fs.connect(request["database"])
    try:
        rows = connection.cursor().execute(request["statement"]).fetchall()
        return JSONResponse({"data": [[None if value is None else str(value) for value in row] for row in rows]})
    except Exception as error:
        return JSONResponse({"message": str(error)}, status_code=422)
    finally:
        connection.close()


async def statements(request):
    return await run_in_threadpool(query, await request.json())


app.add_route("/api/v2/statements", statements, methods=["POST"])
shared_fs.duck_conn.execute("SET GLOBAL autoinstall_known_extensions = false")
shared_fs.connect("home")  # two logins that create one database at once would fail
for name in "sqlglot", "fakesnow.server":
    logging.getLogger(name).setLevel(logging.ERROR)
listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(listener.getsockname()[1], flush=True)
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
