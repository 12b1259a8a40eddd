// Usage: node chain-buyer.mjs URL...
// Buys each URL in sequence with one key, and prints the result.
import { runPurchases } from "./purchase.mjs";

for (const url of process.argv.slice(2)) console.log(url, JSON.stringify(await runPurchases(url, 1, 1)));
