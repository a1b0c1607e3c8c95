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
  try {
    const result = await tasks[task](args);
    return ["ack", { token, result, seconds: seconds() }];
  } catch (thrown) {
    const error = { type: thrown.name, message: thrown.message, traceback: thrown.stack };
    const retries = thrown instanceof RangeError ? 0 : undefined; // bad input stays bad
    return ["nack", { token, error, retries, seconds: seconds() }];
  } finally {
    clearInterval(renewing);
  }
}

// Outlasts a restart of the server. Repeating an ack or a nack is safe.
async function insist(path, body) {
  for (;;) {
    try {
      return await call(path, body);
    } catch (error) {
      if (error.name === "StaleToken") return; // the job has gone to someone else
      if (error.message !== "fetch failed" && error.name !== "StoreUnavailable") throw error;
      await sleep(1000);
    }
  }
}

// One pull for each free slot: a job that waits in a buffer is one the scheduler cannot move.
async function slot() {
  for (;;) {
    for (const job of await insist("pull", { tasks: Object.keys(tasks) })) {
      await insist(...(await run(job)));
    }
  }
}

await Promise.all(Array.from({ length: 4 }, slot));
