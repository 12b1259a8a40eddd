// Usage: node persistent-buyer.mjs COUNT CONCURRENCY
// Makes COUNT purchases from each URL on standard input, and prints "done" after each URL.
// One process serves every round, so Node starts only once.
import { createInterface } from "node:readline";
import { runPurchases } from "./purchase.mjs";

const [count, concurrency] = process.argv.slice(2).map(Number);
for await (const url of createInterface(process.stdin)) {
  await runPurchases(url, count, concurrency);
  console.log("done");
}
