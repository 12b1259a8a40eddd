// Usage: node mpp-buyer.mjs fetch|mcp|sse|websocket WALLET_VARIANT NODE_URL URL COUNT
// Prints the result of each purchase or streamed token, as a JSON array.
import { buyWithFetch, buyWithMcp, buyWithSse, buyWithWebSocket, createWallet } from "./mpp-client.mjs";

const [transport, variant, nodeUrl, url, count] = process.argv.slice(2);
const buy = { fetch: buyWithFetch, mcp: buyWithMcp, sse: buyWithSse, websocket: buyWithWebSocket }[transport];
console.log(JSON.stringify(await buy(createWallet(nodeUrl, variant), url, Number(count))));
