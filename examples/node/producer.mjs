// Submits a job for each word given, and prints how it ended: node producer.mjs stressed drawer
import { call } from "./client.mjs";

const words = process.argv.slice(2);
const jobs = await call(
  "jobs/batch",
  words.map((word) => ({ task: "words.reverse", arguments: { word }, size: word.length })),
);
for (const { id } of jobs) {
  let job;
  do job = await call(`jobs/${id}?wait=30`);
  while (job.finished_at === null);
  console.log(job.error ? `${job.state}: ${job.error.message}` : job.result);
}
