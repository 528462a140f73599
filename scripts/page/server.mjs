// A real `jumar serve`, on loopback.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

export function fixture(name) {
  return fileURLToPath(new URL(`../../tests/fixtures/${name}`, import.meta.url));
}

export async function startServer(jumar, { model = fixture("qwen3"), port = 0, flags = [] }) {
  const child = spawn(jumar, ["serve", model, "--port", port, ...flags], { stdio: ["ignore", "ignore", "pipe"] });
  const exited = once(child, "exit");
  const kill = () => {
    child.kill("SIGKILL");
    return exited;
  };

  const log = [];
  for await (const line of createInterface({ input: child.stderr })) {
    log.push(line);
    const address = /at (http:\S+)/.exec(line)?.[1];
    if (!address) continue;
    child.stderr.resume();
    const url = new URL(address);
    return { url: url.href, port: url.port, kill };
  }
  throw new Error(`the server did not start:\n${log.join("\n")}`);
}
