// A proxy that serves a server under a path prefix, and can stand in for the model. A case that writes the reply
// itself, chunk by chunk, knows just what the page has received at each step, so it depends on no timing.

import { once } from "node:events";
import http from "node:http";

export async function startProxy(server, { rewritesHost = false } = {}) {
  const scripts = [];
  const proxy = http.createServer((request, response) => {
    if (rewritesHost) request.headers.host = new URL(server.url).host;
    // Any one folder serves as the prefix.
    const path = /^\/\w+(\/.*)/.exec(request.url)?.[1];
    if (!path) response.writeHead(404).end();
    else if (path === "/v1/chat/completions" && scripts.length > 0) scripts.shift()(new Reply(response));
    else forward(request, response, new URL(path, server.url));
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");

  return {
    url: `http://127.0.0.1:${proxy.address().port}/jumar/`,
    /** Keeps the next chat request from the server, and resolves to its `Reply`. */
    nextReply: () => new Promise((resolve) => scripts.push(resolve)),
    close() {
      proxy.close();
      proxy.closeAllConnections();
    },
  };
}

function forward(request, response, url) {
  const onward = http.request(url, { method: request.method, headers: request.headers, agent: false }, (answer) => {
    response.writeHead(answer.statusCode, answer.headers);
    answer.on("error", () => response.destroy()).pipe(response);
  });
  onward.on("error", () => (response.headersSent ? response.destroy() : response.writeHead(502).end("Bad Gateway")));
  response.on("close", () => onward.destroy());
  request.pipe(onward);
}

/** A streamed reply that a case writes. */
class Reply {
  #response;
  #tokens = 0;

  constructor(response) {
    this.#response = response;
    response.writeHead(200, { "Content-Type": "text/event-stream" }).flushHeaders();
    /** Resolves once either side has hung up. */
    this.closed = once(response, "close");
  }

  think(reasoning) {
    return this.#chunk({ delta: { reasoning } });
  }

  say(content) {
    return this.#chunk({ delta: { content } });
  }

  end(reason = "stop") {
    this.#chunk({ delta: {}, finish_reason: reason });
    this.#response.end("data: [DONE]\n\n");
  }

  /** Breaks the connection, as a server does that is killed. */
  cut() {
    this.#response.destroy();
  }

  #chunk(choice) {
    const chunk = { choices: [choice], usage: { completion_tokens: ++this.#tokens } };
    this.#response.write(`data: ${JSON.stringify(chunk)}\n\n`);
    return this;
  }
}
