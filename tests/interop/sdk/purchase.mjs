// Buys with the official fetch client and a throwaway key, without any proxy configuration.
import { ExactEvmScheme } from "@x402/evm/exact/client";
import { UptoEvmScheme } from "@x402/evm/upto/client";
import { wrapFetchWithPayment, x402Client } from "@x402/fetch";
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";

/** @typedef {{status: number | null, body: string}} Result If `status` is null, `body` is the error. */

/** The number of payments signed, whether or not the proxy forwarded them. */
export let signedCount = 0;

const account = privateKeyToAccount(generatePrivateKey());
const client = new x402Client()
  .register("eip155:*", new ExactEvmScheme(account))
  .register("eip155:*", new UptoEvmScheme(account))
  .setSpendControls(false) // The SDK's own $1 cap would mask the proxy's limits.
  .onAfterPaymentCreation(async () => {
    signedCount++;
  });
const fetchWithPayment = wrapFetchWithPayment(fetch, client);

/**
 * Makes `count` purchases, with up to `concurrency` in flight.
 * @param {string} url Any `NUMBER` in it is replaced with the purchase's sequence number.
 * @param {number} count
 * @param {number} concurrency
 * @returns {Promise<Result[]>}
 */
export async function runPurchases(url, count, concurrency) {
  const results = [];
  let startedCount = 0;
  await Promise.all(Array.from({ length: concurrency }, async () => {
    while (startedCount++ < count) results.push(await buyOnce(url.replace("NUMBER", String(startedCount))));
  }));
  return results;
}

/**
 * @param {string} url
 * @returns {Promise<Result>}
 */
async function buyOnce(url) {
  try {
    const response = await fetchWithPayment(url);
    return { status: response.status, body: await response.text() };
  } catch (error) {
    return { status: null, body: [error.message, error.cause?.message].filter(Boolean).join(": ") };
  }
}
