// Runs jobs in four slots until it is stopped: node consumer.mjs
import { setTimeout as sleep } from "node:timers/promises";
import { call } from "./client.mjs";

const tasks = {
  "words.reverse": async ({ word }) => {
    if (!word) throw new RangeError("there is nothing to reverse");
    return [...word].reverse().join("");
  },
};

async function run({ task, token, arguments: args }) {
  // The lease is 30 s. A lost renewal does no harm if the next one arrives.
  const renewing = setInterval(() => call("renew", { token }).catch(console.error), 10_000);
  const start = performance.now();
  const seconds = () => (performance.now() - start) / 1000;
  let ran = false;
  try {
    const result = await tasks[task](args);
    ran = true;
    await insist("ack", { token, result, seconds: seconds() });
  } catch (thrown) {
    // Bad input stays bad, and so does a result that is too large or is not JSON.
    const retries = ran || thrown instanceof RangeError ? 0 : undefined;
    await insist("nack", { token, error: describe(thrown), retries, seconds: seconds() });
  } finally {
    clearInterval(renewing);
  }
}

// Anything can be thrown, and the server refuses half of a surrogate pair.
function describe(thrown) {
  const { name, message, stack = "" } = thrown instanceof Error ? thrown : new Error(thrown);
  return { type: name, message: message.toWellFormed(), traceback: stack.toWellFormed() };
}

// Outlasts a restart of the server. Repeating an ack or a nack is safe.
async function insist(path, body) {
  for (;;) {
    try {
      return await call(path, body);
    } catch (error) {
      if (error.name === "StaleToken") return; // the job has gone to someone else
      const cutOff = ["fetch failed", "terminated"].includes(error.message);
      if (!cutOff && ![502, 503, 504].includes(error.status)) throw error;
      await sleep(1000);
    }
  }
}

// One pull for each free slot: a job that waits in a buffer is one the scheduler cannot move.
async function slot() {
  for (;;) {
    for (const job of await insist("pull", { tasks: Object.keys(tasks) })) await run(job);
  }
}

await Promise.all(Array.from({ length: 4 }, slot));
