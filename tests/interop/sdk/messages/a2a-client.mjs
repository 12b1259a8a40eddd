// The official A2A client, with payments from the official x402 client (version 2) or from `a2a-x402` (version 1).
import { randomUUID } from "node:crypto";
import { createRequire } from "node:module";
import { SendMessageRequest } from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory, RestTransportFactory } from "@a2a-js/sdk/client";
import { x402Client } from "@x402/core/client";
import { ExactEvmScheme } from "@x402/evm/exact/client";
import { NETWORK, SELLER_URL } from "./shared.mjs";

/** @typedef {import("viem").LocalAccount} Account */
/** @typedef {(taskId: string, challenge: object) => Promise<object>} CreatePaymentMessage */

/**
 * @param {Account} account
 * @returns {CreatePaymentMessage}
 */
function createOfficialPayer(account) {
  const client = new x402Client().register(NETWORK, new ExactEvmScheme(account));
  return async (taskId, challenge) => {
    const payload = await client.createPaymentPayload(challenge);
    const metadata = { "x402.payment.status": "payment-submitted", "x402.payment.payload": payload };
    return { messageId: randomUUID(), taskId, parts: [{ text: "Here is the payment." }], metadata };
  };
}

/**
 * @param {Account} account
 * @returns {CreatePaymentMessage}
 */
function createA2aX402Payer(account) {
  // The package's ES module build omits file extensions from its imports, so Node.js cannot load it.
  const { createPaymentSubmissionMessage, processPaymentRequired } = createRequire(import.meta.url)("a2a-x402");
  const wallet = {
    address: account.address,
    signTypedData: (domain, types, message) =>
      account.signTypedData({ domain, types, message, primaryType: Object.keys(types)[0] }),
  };
  return async (taskId, challenge) =>
    createPaymentSubmissionMessage(taskId, await processPaymentRequired(challenge, wallet));
}

/**
 * @param {Account} account
 * @param {string[]} flags Any of "rest" (default JSON-RPC), "streaming" and "a2a-x402".
 * @returns {Promise<import("./shared.mjs").BuyForecast>}
 */
export async function connectA2aClient(account, flags) {
  const isVersion1 = flags.includes("a2a-x402");
  const createPaymentMessage = isVersion1 ? createA2aX402Payer(account) : createOfficialPayer(account);
  const transports = [flags.includes("rest") ? new RestTransportFactory() : new JsonRpcTransportFactory()];
  const cardUrl = `${SELLER_URL}/a2a/v${isVersion1 ? 1 : 2}/card`;
  const client = await new ClientFactory({ transports }).createFromUrl(cardUrl, "");

  /**
   * Returns the last status message of the task.
   * @param {object} message In its JSON representation.
   */
  const sendMessage = async (message) => {
    const request = SendMessageRequest.fromJSON({ message: { ...message, role: "ROLE_USER" } });
    if (!flags.includes("streaming")) return (await client.sendMessage(request)).status.message;
    const events = await Array.fromAsync(client.sendMessageStream(request));
    return events.at(-1).payload.value.status.message;
  };

  return async (city) => {
    const { taskId, metadata } = await sendMessage({ messageId: randomUUID(), parts: [{ text: city }] });
    const reply = await sendMessage(await createPaymentMessage(taskId, metadata["x402.payment.required"]));
    const isPaid = reply.metadata["x402.payment.receipts"]?.at(-1).success === true;
    return { isPaid, text: reply.parts[0].content.value };
  };
}
