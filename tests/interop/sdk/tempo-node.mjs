// A mock Tempo node, since the real one cannot run in tests. It decodes each signed transaction, applies its transfers
// and escrow calls to in-memory state, and answers with the receipts and events that mppx verifies.
import { Session } from "mppx/tempo";
import {
  decodeFunctionData, encodeAbiParameters, encodeEventTopics, encodeFunctionResult, getAbiItem, keccak256,
  toFunctionSelector, toHex, zeroHash,
} from "viem";
import { Abis, Transaction } from "viem/tempo";

/** @typedef {{address: string, topics: string[], data: string}} Log */

const CHAIN_ID = 42431;
const BASE_FEE = 20_000_000_000n;
const BALANCE_ATOMIC = 10n ** 9n;
const BALANCE_OF_SELECTOR = toFunctionSelector("balanceOf(address)");
const GET_KEY_SELECTOR = toFunctionSelector("getKey(address,address)");
const GAS_ESTIMATE = 300_000n;
const { Channel, escrowAbi, Protocol: { tip20ChannelEscrow } } = Session.Precompile;

export class TempoNode {
  /** The total that executed transactions transferred or deposited, in atomic units. */
  debitedAtomic = 0;
  /** The part of `debitedAtomic` that was deposited and has not been paid to a payee. */
  unclaimedAtomic = 0;
  #receipts = new Map();
  #channels = new Map();

  /**
   * @param {{id: number, method: string, params?: any[]}} request
   * @returns {object} The JSON-RPC response.
   */
  handleRequest({ id, method, params = [] }) {
    const result = this.#callMethod(method, params);
    const error = { code: -32601, message: `method ${method} is not supported` };
    return result === undefined ? { jsonrpc: "2.0", id, error } : { jsonrpc: "2.0", id, result };
  }

  /**
   * @param {string} method
   * @param {any[]} params
   * @returns {unknown} Undefined for an unsupported method.
   */
  #callMethod(method, [firstParam]) {
    const number = toHex(this.#receipts.size + 1);
    const timestamp = toHex(Math.floor(Date.now() / 1000));
    const handlers = {
      eth_blockNumber: () => number,
      eth_call: () => this.#readContract(firstParam),
      eth_chainId: () => toHex(CHAIN_ID),
      eth_estimateGas: () => toHex(GAS_ESTIMATE),
      eth_getBlockByNumber: () => ({ number, timestamp, hash: zeroHash, baseFeePerGas: toHex(BASE_FEE) }),
      eth_getTransactionCount: () => "0x0",
      eth_getTransactionReceipt: () => this.#receipts.get(firstParam) ?? null,
      eth_maxPriorityFeePerGas: () => "0x0",
      eth_sendRawTransaction: () => this.#executeTransaction(firstParam).transactionHash,
      eth_sendRawTransactionSync: () => this.#executeTransaction(firstParam),
    };
    return handlers[method]?.();
  }

  /**
   * @param {{to?: string, data?: string}} call
   * @returns {string} The return data. Every account is funded, every access key active, and every simulation succeeds.
   */
  #readContract({ to, data = "0x" }) {
    if (data.startsWith(BALANCE_OF_SELECTOR)) return toHex(BALANCE_ATOMIC, { size: 32 });
    if (data.startsWith(GET_KEY_SELECTOR)) {
      const [, keyId] = decodeFunctionData({ abi: Abis.accountKeychain, data }).args;
      const result = { keyId, signatureType: 1, expiry: 2n ** 40n, enforceLimits: false, isRevoked: false };
      return encodeFunctionResult({ abi: Abis.accountKeychain, functionName: "getKey", result });
    }
    if (to?.toLowerCase() !== tip20ChannelEscrow) return zeroHash;
    const { functionName, args } = decodeFunctionData({ abi: escrowAbi, data });
    if (!["getChannel", "getChannelState"].includes(functionName)) return zeroHash;
    const channelId = functionName === "getChannel" ? computeChannelId(args[0]) : args[0];
    const state = { settled: 0n, deposit: this.#channels.get(channelId) ?? 0n, closeRequestedAt: 0 };
    const result = functionName === "getChannel" ? { descriptor: args[0], state } : state;
    return encodeFunctionResult({ abi: escrowAbi, functionName, result });
  }

  /**
   * @param {string} serialized
   * @returns {object} The receipt. A transaction that is sent again does not execute again.
   */
  #executeTransaction(serialized) {
    const transactionHash = keccak256(serialized);
    if (this.#receipts.has(transactionHash)) return this.#receipts.get(transactionHash);
    const transaction = Transaction.deserialize(serialized);
    const location = { transactionHash, transactionIndex: "0x0", blockHash: zeroHash, blockNumber: "0x1" };
    const logs = transaction.calls
      .flatMap((call) => call.to.toLowerCase() === tip20ChannelEscrow
        ? this.#callEscrow(transaction, call.data)
        : this.#transferTokens(transaction.from, call))
      .map((log, index) => ({ ...log, ...location, logIndex: toHex(index), removed: false }));
    const gasUsed = toHex(GAS_ESTIMATE);
    const receipt = { ...location, logs, gasUsed, status: "0x1", type: "0x76", from: transaction.from };
    this.#receipts.set(transactionHash, receipt);
    return receipt;
  }

  /**
   * @param {string} from
   * @param {{to: string, data: string}} call
   * @returns {Log[]}
   */
  #transferTokens(from, call) {
    const [to, amount, memo] = decodeFunctionData({ abi: Abis.tip20, data: call.data }).args;
    this.debitedAtomic += Number(amount);
    const names = memo ? ["Transfer", "TransferWithMemo"] : ["Transfer"];
    return names.map((name) => encodeLog(call.to, Abis.tip20, name, { from, to, amount, memo }));
  }

  /**
   * @param {{from: string}} transaction
   * @param {string} data
   * @returns {Log[]}
   */
  #callEscrow(transaction, data) {
    const { functionName, args } = decodeFunctionData({ abi: escrowAbi, data });
    if (functionName === "open") {
      const [payee, operator, token, deposit, salt, authorizedSigner] = args;
      const payer = transaction.from;
      const expiringNonceHash = Channel.computeExpiringNonceHash(transaction, { sender: payer });
      const descriptor = { payer, payee, operator, token, salt, authorizedSigner, expiringNonceHash };
      this.#addDeposit(descriptor, deposit);
      return [encodeChannelLog("ChannelOpened", descriptor, { deposit })];
    }
    const [descriptor, amount, capture] = args;
    if (functionName === "topUp") {
      const newDeposit = this.#addDeposit(descriptor, amount);
      return [encodeChannelLog("TopUp", descriptor, { additionalDeposit: amount, newDeposit })];
    }
    if (functionName !== "close") return [];
    const refundedToPayer = this.#channels.get(computeChannelId(descriptor)) - capture;
    this.#channels.delete(computeChannelId(descriptor));
    this.unclaimedAtomic -= Number(capture);
    return [encodeChannelLog("ChannelClosed", descriptor, { settledToPayee: capture, refundedToPayer })];
  }

  /**
   * @param {object} descriptor
   * @param {bigint} amount
   * @returns {bigint} The channel's new deposit.
   */
  #addDeposit(descriptor, amount) {
    const channelId = computeChannelId(descriptor);
    this.#channels.set(channelId, (this.#channels.get(channelId) ?? 0n) + amount);
    this.debitedAtomic += Number(amount);
    this.unclaimedAtomic += Number(amount);
    return this.#channels.get(channelId);
  }
}

/**
 * @param {object} descriptor
 * @returns {string}
 */
function computeChannelId(descriptor) {
  return Channel.computeId({ ...descriptor, chainId: CHAIN_ID });
}

/**
 * @param {string} eventName
 * @param {object} descriptor
 * @param {object} fields The event's arguments that the descriptor does not hold.
 * @returns {Log}
 */
function encodeChannelLog(eventName, descriptor, fields) {
  const args = { channelId: computeChannelId(descriptor), ...descriptor, ...fields };
  return encodeLog(tip20ChannelEscrow, escrowAbi, eventName, args);
}

/**
 * @param {string} address
 * @param {object[]} abi
 * @param {string} eventName
 * @param {object} args
 * @returns {Log}
 */
function encodeLog(address, abi, eventName, args) {
  const inputs = getAbiItem({ abi, name: eventName }).inputs.filter((input) => !input.indexed);
  const data = encodeAbiParameters(inputs, inputs.map((input) => args[input.name]));
  return { address, data, topics: encodeEventTopics({ abi, eventName, args }) };
}
