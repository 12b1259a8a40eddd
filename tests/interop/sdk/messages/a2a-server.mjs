// An A2A agent on the official SDK that charges for each task, over JSON-RPC and REST.
import { randomUUID } from "node:crypto";
import { AgentCard, Message, TaskState } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { jsonRpcHandler, restHandler, UserBuilder } from "@a2a-js/sdk/server/express";
import express from "express";
import { FAILURE_TEXT, SELLER_URL, V1_NETWORK } from "./shared.mjs";

/** @typedef {import("./shared.mjs").SellerOptions} SellerOptions */

/**
 * @param {1 | 2} x402Version
 * @param {SellerOptions["accepts"][number]} offer In the format of version 2.
 * @returns {object} The value of `x402.payment.required`.
 */
function buildChallenge(x402Version, offer) {
  const url = `${SELLER_URL}/a2a`;
  if (x402Version === 2) return { x402Version, resource: { url }, accepts: [offer] };
  const { amount, ...commonFields } = offer;
  const resourceFields = { resource: url, description: "A forecast", mimeType: "text/plain" };
  const v1Offer = { ...commonFields, ...resourceFields, network: V1_NETWORK, maxAmountRequired: amount };
  return { x402Version, accepts: [v1Offer] };
}

/**
 * @param {string} facilitatorUrl
 * @param {"verify" | "settle"} operation
 * @param {object} body
 * @returns {Promise<{isValid?: boolean, success?: boolean}>}
 */
async function callFacilitator(facilitatorUrl, operation, body) {
  const init = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  return (await fetch(`${facilitatorUrl}/${operation}`, init)).json();
}

/**
 * @param {1 | 2} x402Version
 * @param {SellerOptions} options
 * @returns {import("@a2a-js/sdk/server").AgentExecutor}
 */
function createExecutor(x402Version, { facilitatorUrl, accepts, getForecast }) {
  const challenge = buildChallenge(x402Version, accepts[0]);

  /** @type {import("@a2a-js/sdk/server").AgentExecutor["execute"]} */
  const execute = async ({ taskId, contextId, task, userMessage }, eventBus) => {
    /**
     * @param {TaskState} state
     * @param {string} text
     * @param {object} metadata
     */
    const publishStatus = (state, text, metadata) => {
      const fields = { messageId: randomUUID(), taskId, contextId, role: "ROLE_AGENT", parts: [{ text }], metadata };
      const status = { state, message: Message.fromJSON(fields) };
      eventBus.publish(AgentEvent.statusUpdate({ taskId, contextId, status }));
    };

    const history = task?.history ?? [userMessage];
    const status = { state: TaskState.TASK_STATE_WORKING };
    eventBus.publish(AgentEvent.task({ id: taskId, contextId, status, history, artifacts: [] }));
    const paymentPayload = userMessage.metadata?.["x402.payment.payload"];
    if (!paymentPayload) {
      const metadata = { "x402.payment.status": "payment-required", "x402.payment.required": challenge };
      return publishStatus(TaskState.TASK_STATE_INPUT_REQUIRED, "Payment is required.", metadata);
    }

    const payment = { paymentPayload, paymentRequirements: challenge.accepts[0] };
    const { isValid } = await callFacilitator(facilitatorUrl, "verify", payment);
    const forecast = isValid && getForecast(history[0].parts[0].content.value);
    if (!forecast) {
      const metadata = { "x402.payment.status": isValid ? "payment-verified" : "payment-failed" };
      return publishStatus(TaskState.TASK_STATE_FAILED, FAILURE_TEXT, metadata);
    }
    publishStatus(TaskState.TASK_STATE_WORKING, "Payment is verified.", { "x402.payment.status": "payment-verified" });
    const receipt = await callFacilitator(facilitatorUrl, "settle", payment);
    const metadata = { "x402.payment.status": "payment-completed", "x402.payment.receipts": [receipt] };
    return publishStatus(TaskState.TASK_STATE_COMPLETED, forecast, metadata);
  };
  return { execute, cancelTask: async () => {} };
}

/**
 * Serves one agent for each x402 version, at /v1 and /v2.
 * @param {SellerOptions} options
 * @returns {import("express").Router}
 */
export function createA2aRouter(options) {
  const router = express.Router();
  for (const x402Version of [1, 2]) {
    const path = `/v${x402Version}`;
    const card = {
      name: "weather",
      capabilities: { streaming: true },
      supportedInterfaces: [
        { url: `${SELLER_URL}/a2a${path}/json-rpc`, protocolBinding: "JSONRPC", protocolVersion: "1.0" },
        { url: `${SELLER_URL}/a2a${path}/rest`, protocolBinding: "HTTP+JSON", protocolVersion: "1.0" },
      ],
    };
    const executor = createExecutor(x402Version, options);
    const requestHandler = new DefaultRequestHandler(AgentCard.fromJSON(card), new InMemoryTaskStore(), executor);
    const handlerOptions = { requestHandler, userBuilder: UserBuilder.noAuthentication };
    router.get(`${path}/card`, (_, response) => response.json(card));
    router.use(`${path}/json-rpc`, jsonRpcHandler(handlerOptions));
    router.use(`${path}/rest`, restHandler(handlerOptions));
  }
  return router;
}
