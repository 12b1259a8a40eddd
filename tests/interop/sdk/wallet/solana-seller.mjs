// The official Express middleware and Solana facilitator for the wallet whose address is the argument. Transactions
// run in LiteSVM, with the real token programs, behind the few JSON-RPC methods that the SDK and the wallet call.
import { createRequire } from "node:module";
import {
  findAssociatedTokenPda, getMintEncoder, getTokenDecoder, getTokenEncoder, TOKEN_PROGRAM_ADDRESS,
} from "@solana-program/token";
import { TOKEN_2022_PROGRAM_ADDRESS } from "@solana-program/token-2022";
import { generateKeyPairSigner } from "@solana/kit";
import { x402Facilitator } from "@x402/core/facilitator";
import { decodePaymentSignatureHeader, encodePaymentRequiredHeader } from "@x402/core/http";
import { paymentMiddleware, x402ResourceServer } from "@x402/express";
import { SOLANA_DEVNET_CAIP2 as NETWORK, toFacilitatorSvmSigner, USDC_DEVNET_ADDRESS as USDC } from "@x402/svm";
import { ExactSvmScheme as ExactFacilitator } from "@x402/svm/exact/facilitator";
import { ExactSvmScheme } from "@x402/svm/exact/server";
import express from "express";
import { FailedTransactionMetadata, LiteSVM } from "litesvm";
import { listenOnLoopback, runSeller } from "./control.mjs";

// The @solana/kit that LiteSVM depends on decodes version 1 transactions. The SDK's does not.
const kit = createRequire(import.meta.resolve("litesvm"))("@solana/kit");
const PYUSD = "CXk2AMBfi3TwaEL2468s6zP8xq9NxTXjp9gjMgzeUynM";
const TOKEN_PROGRAMS = { [USDC]: TOKEN_PROGRAM_ADDRESS, [PYUSD]: TOKEN_2022_PROGRAM_ADDRESS };
const payer = process.argv[2];
const feePayer = await generateKeyPairSigner();
const payee = (await generateKeyPairSigner()).address;
const splitPayee = (await generateKeyPairSigner()).address;

/**
 * @param {string} owner
 * @param {string} mint
 */
const findTokenAccount = async (owner, mint) =>
  (await findAssociatedTokenPda({ owner, mint, tokenProgram: TOKEN_PROGRAMS[mint] }))[0];

const svm = new LiteSVM();
svm.airdrop(feePayer.address, 1_000_000_000n);
for (const [mint, programAddress] of Object.entries(TOKEN_PROGRAMS)) {
  const account = { programAddress, lamports: 10_000_000n, executable: false };
  const mintState = {
    mintAuthority: null, supply: 1_000_000n, decimals: 6, isInitialized: true, freezeAuthority: null,
  };
  svm.setAccount({ ...account, address: mint, data: getMintEncoder().encode(mintState) });
  for (const [owner, amount] of [[payer, 1_000_000n], [payee, 0n]]) {
    const state = {
      mint, owner, amount, delegate: null, state: 1, isNative: null, delegatedAmount: 0n, closeAuthority: null,
    };
    svm.setAccount({ ...account, address: await findTokenAccount(owner, mint), data: getTokenEncoder().encode(state) });
  }
}

/** @param {string} base64 */
const decodeTransaction = (base64) => kit.getTransactionDecoder().decode(Buffer.from(base64, "base64"));

/**
 * Executes `transaction`, and returns its signature.
 * @param {import("@solana/kit").Transaction} transaction
 * @returns {string}
 */
function executeTransaction(transaction) {
  const result = svm.sendTransaction(transaction);
  if (result instanceof FailedTransactionMetadata) throw new Error(result.toString());
  return kit.getSignatureFromTransaction(transaction);
}

const node = express().post("/", express.json(), ({ body: { id, method, params } }, response) => {
  /** @param {unknown} value */
  const sendValue = (value) => response.json({ jsonrpc: "2.0", id, result: { context: { slot: 1 }, value } });
  switch (method) {
    case "getLatestBlockhash":
      return sendValue({ blockhash: svm.latestBlockhash(), lastValidBlockHeight: 150 });
    case "getAccountInfo": {
      const account = svm.getAccount(params[0]);
      if (!account.exists) return sendValue(null);
      const { offset, length } = params[1].dataSlice ?? { offset: 0, length: account.data.length };
      const data = [Buffer.from(account.data.slice(offset, offset + length)).toString("base64"), "base64"];
      return sendValue({ data, owner: account.programAddress, lamports: Number(account.lamports), executable: false });
    }
    case "simulateTransaction": {
      const result = svm.withSigverify(false).simulateTransaction(decodeTransaction(params[0]));
      svm.withSigverify(true);
      return sendValue({ err: result instanceof FailedTransactionMetadata ? result.toString() : null, logs: [] });
    }
    case "sendTransaction":
      return response.json({ jsonrpc: "2.0", id, result: executeTransaction(decodeTransaction(params[0])) });
    case "getSignatureStatuses":
      return sendValue(params[0].map((signature) =>
        svm.getTransaction(signature) && { confirmationStatus: "confirmed", err: null }));
    default:
      return response.json({ jsonrpc: "2.0", id, error: { code: -32601, message: `unknown method ${method}` } });
  }
});
const nodeUrl = `http://127.0.0.1:${await listenOnLoopback(node)}`;

const officialFacilitator = new x402Facilitator()
  .register(NETWORK, new ExactFacilitator(toFacilitatorSvmSigner(feePayer, { defaultRpcUrl: nodeUrl })));
const facilitator = {
  /** @returns {Promise<import("@x402/core/types").SupportedResponse>} */
  getSupported: async () => officialFacilitator.getSupported(),
  verify: officialFacilitator.verify.bind(officialFacilitator),
  settle: officialFacilitator.settle.bind(officialFacilitator),
};
/** @param {{rpcUrl?: string}} options */
const createServer = (options) => new x402ResourceServer(facilitator).register(NETWORK, new ExactSvmScheme(options));

const app = express();
const exact = { scheme: "exact", network: NETWORK, payTo: payee, price: "$0.01" };
const routes = {
  "/exact": { accepts: exact },
  "/memo": { accepts: { ...exact, extra: { memo: "m".repeat(256) } } },
  // The wallet has no account for the cheaper token.
  "/token-2022": {
    accepts: [
      { ...exact, price: { asset: "4F6PM96JJxngmHnZLBh9n58RH4aTVNWvDs2nuwrT5BP7", amount: "5000" } },
      { ...exact, price: { asset: PYUSD, amount: "10000" } },
    ],
  },
};
app.use(paymentMiddleware(routes, createServer({})));
app.use(paymentMiddleware({ "/with-blockhash": { accepts: exact } }, createServer({ rpcUrl: nodeUrl })));

// The installed SDK predates splits and version 1 transactions, so this route builds the offer and executes the
// payment itself.
app.get("/split/:version", async (request, response, next) => {
  const version = Number(request.params.version);
  const header = request.get("payment-signature");
  if (!header) {
    const splits = [{ payTo: splitPayee, amount: "1000", ataCreationRequired: true }];
    const extra = { feePayer: feePayer.address, transactionVersions: [version], splits };
    const offer = {
      scheme: "exact", network: NETWORK, amount: "10000", asset: USDC, payTo: payee, maxTimeoutSeconds: 60, extra,
    };
    const challenge = encodePaymentRequiredHeader({ x402Version: 2, accepts: [offer] });
    return response.status(402).set("payment-required", challenge).end();
  }
  const transaction = decodeTransaction(decodePaymentSignatureHeader(header).payload.transaction);
  if (kit.getTransactionVersionDecoder().decode(transaction.messageBytes) !== version) return response.sendStatus(400);
  executeTransaction(await kit.partiallySignTransaction([feePayer.keyPair], transaction));
  return next();
});
app.use((_, response) => response.json({ ok: true }));

/**
 * @param {string} owner
 * @param {string} mint
 * @returns {Promise<bigint>}
 */
async function getBalance(owner, mint) {
  const account = svm.getAccount(await findTokenAccount(owner, mint));
  return account.exists ? getTokenDecoder().decode(account.data).amount : 0n;
}

await runSeller(app, nodeUrl, {
  /** @returns {Promise<object>} */
  async report() {
    return {
      received: await getBalance(payee, USDC),
      split_received: await getBalance(splitPayee, USDC),
      token_2022_received: await getBalance(payee, PYUSD),
    };
  },
});
