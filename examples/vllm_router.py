"""A small router for one prefill and one decode server of vLLM. See docs/vllm-kv.md.

Nothing in it is particular to Tensorway: it does what a router does for `NixlConnector`.
"""

import argparse

from aiohttp import ClientSession, ClientTimeout, TCPConnector, web

SESSION = web.AppKey("session", ClientSession)


async def complete(request):
    session, body = request.app[SESSION], await request.json()
    # Prefill computes the prompt, and says where it keeps the pages.
    first = body | {"max_tokens": 1, "stream": False, "stream_options": None, "min_tokens": 0}
    first["kv_transfer_params"] = {"do_remote_decode": True}
    if "max_completion_tokens" in first:
        first["max_completion_tokens"] = 1
    async with session.post(options.prefill + request.path, json=first) as prefilled:
        if not prefilled.ok:
            return web.json_response(await prefilled.json(), status=prefilled.status)
        body["kv_transfer_params"] = (await prefilled.json())["kv_transfer_params"]
    # Decode loads those pages, and generates.
    async with session.post(options.decode + request.path, json=body) as decoded:
        response = web.StreamResponse(status=decoded.status)
        response.content_type = decoded.content_type
        await response.prepare(request)
        async for chunk in decoded.content.iter_any():
            await response.write(chunk)
        return response


async def health(_):
    return web.Response()


async def open_session(app):
    # By default aiohttp would end an answer after 5 minutes, and hold back all but 100 requests.
    # Prefill's lease on a request's pages could lapse while the request waited here.
    connector, timeout = TCPConnector(limit=0), ClientTimeout(total=3600, sock_connect=30)
    async with ClientSession(connector=connector, timeout=timeout) as app[SESSION]:
        yield


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill", required=True, metavar="URL")
    parser.add_argument("--decode", required=True, metavar="URL")
    parser.add_argument("--port", type=int, default=8080)
    options = parser.parse_args()
    app = web.Application()
    app.cleanup_ctx.append(open_session)
    app.router.add_get("/health", health)
    app.router.add_post("/v1/completions", complete)
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=options.port)
