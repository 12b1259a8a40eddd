// Sellers on anvil for the wallet whose address is the argument: the official Express middleware and facilitator,
// mppx's evm method, and Circle's Gateway middleware. Circle's hosted API is mocked, since it cannot run locally.
import { createGatewayMiddleware } from "@circle-fin/x402-batching/server";
import { x402Facilitator } from "@x402/core/facilitator";
import { decodePaymentSignatureHeader } from "@x402/core/http";
import {
  authorizationTypes, PERMIT2_ADDRESS, toFacilitatorEvmSigner, x402ExactPermit2ProxyAddress,
  x402UptoPermit2ProxyAddress,
} from "@x402/evm";
import { ExactEvmScheme as ExactFacilitator } from "@x402/evm/exact/facilitator";
import { ExactEvmScheme } from "@x402/evm/exact/server";
import { UptoEvmScheme as UptoFacilitator } from "@x402/evm/upto/facilitator";
import { UptoEvmScheme } from "@x402/evm/upto/server";
import { paymentMiddleware, setSettlementOverrides, x402ResourceServer } from "@x402/express";
import { declareEip2612GasSponsoringExtension } from "@x402/extensions";
import {
  declarePaymentIdentifierExtension, extractPaymentIdentifier, PAYMENT_IDENTIFIER, validatePaymentIdentifierRequirement,
} from "@x402/extensions/payment-identifier";
import express from "express";
import { payment } from "mppx/express";
import { evm, Mppx } from "mppx/server";
import { verifyTypedData } from "viem";
import { client, compileContracts, installContract, token as plainToken, url } from "../chain.mjs";
import { listenOnLoopback, runSeller } from "./control.mjs";

const NETWORK = "eip155:84532";
const PAYEE = "0x1111111111111111111111111111111111111111";
const payer = process.argv[2];

const contracts = compileContracts("wallet/Contracts.sol");
const token = await installContract(contracts.PermitToken, plainToken.address);
const gatewayWallet = await installContract(contracts.GatewayWallet, "0x0077777d7EBA4688BDeF3E311b846F25870A19B9");
await installContract(contracts.Permit2, PERMIT2_ADDRESS);
await installContract(contracts.Permit2Proxy, x402ExactPermit2ProxyAddress);
await installContract(contracts.Permit2Proxy, x402UptoPermit2ProxyAddress);

/** @param {import("viem").WriteContractParameters} call */
const writeContract = async (call) => client.waitForTransactionReceipt({ hash: await client.writeContract(call) });
await writeContract({ ...token, functionName: "mint", args: [payer, 1_000_000n] });

const signer = toFacilitatorEvmSigner({ ...client, address: client.account.address });
const officialFacilitator = new x402Facilitator()
  .register(NETWORK, new ExactFacilitator(signer))
  .register(NETWORK, new UptoFacilitator(signer));
const facilitator = {
  /** @returns {Promise<import("@x402/core/types").SupportedResponse>} */
  getSupported: async () => officialFacilitator.getSupported(),
  verify: officialFacilitator.verify.bind(officialFacilitator),
  settle: officialFacilitator.settle.bind(officialFacilitator),
};
const app = express();

// The first paid request fails before it is settled, so that the buyer retries.
const identifiers = [];
app.use("/identified", (request, response, next) => {
  const header = request.get("payment-signature");
  if (!header) return next();
  const payload = decodePaymentSignatureHeader(header);
  if (!validatePaymentIdentifierRequirement(payload, true).valid) return response.sendStatus(400);
  identifiers.push(extractPaymentIdentifier(payload));
  return identifiers.length === 1 ? response.sendStatus(503) : next();
});

const exact = { scheme: "exact", network: NETWORK, payTo: PAYEE, price: "$0.01" };
const sponsoring = declareEip2612GasSponsoringExtension();
const routes = {
  "/upto": { accepts: { ...exact, scheme: "upto" }, extensions: sponsoring },
  "/upto-unsponsored": { accepts: { ...exact, scheme: "upto" } },
  "/permit2": { accepts: { ...exact, extra: { assetTransferMethod: "permit2" } }, extensions: sponsoring },
  "/identified": { accepts: exact, extensions: { [PAYMENT_IDENTIFIER]: declarePaymentIdentifierExtension(true) } },
};
const server = new x402ResourceServer(facilitator)
  .register(NETWORK, new ExactEvmScheme())
  .register(NETWORK, new UptoEvmScheme());
app.use(paymentMiddleware(routes, server));
app.use("/upto", (_, response, next) => {
  setSettlementOverrides(response, { amount: "4000" });
  next();
});

// This route also offers x402, which it accepts only from an mppx client.
const method = evm.charge({
  currency: evm.assets.baseSepolia.USDC,
  recipient: PAYEE,
  x402: { facilitator, routeBinding: "required" },
});
const secretKey = "a made-up secret key for this test seller";
const mppx = Mppx.create({ methods: [method], realm: "seller.test", secretKey });
app.use("/mpp", payment(mppx.evm.charge, { amount: "0.01", description: 'A "quoted" description' }));

let gatewayTotal = 0n;
const gatewayDomain = { name: "GatewayWalletBatched", version: "1", verifyingContract: gatewayWallet.address };
const gatewayApi = express().use(express.json());
gatewayApi.get("/v1/x402/supported", (_, response) => {
  const extra = { ...gatewayDomain, assets: [{ symbol: "USDC", address: token.address, decimals: 6 }] };
  response.json({ kinds: [{ x402Version: 2, scheme: "exact", network: NETWORK, extra }], extensions: [], signers: {} });
});
gatewayApi.post("/v1/x402/:step", async ({ body, params }, response) => {
  const { authorization, signature } = body.paymentPayload.payload;
  const isSigned = await verifyTypedData({
    address: authorization.from,
    domain: { ...gatewayDomain, chainId: client.chain.id },
    types: authorizationTypes,
    primaryType: "TransferWithAuthorization",
    message: authorization,
    signature,
  });
  const isValid = isSigned && Number(authorization.validBefore) - Date.now() / 1000 >= 7 * 24 * 60 * 60;
  if (isValid && params.step === "settle") gatewayTotal += BigInt(authorization.value);
  const { from, nonce } = authorization;
  response.json({ isValid, success: isValid, payer: from, transaction: nonce, network: NETWORK });
});
const facilitatorUrl = `http://127.0.0.1:${await listenOnLoopback(gatewayApi)}`;
app.use("/gateway", createGatewayMiddleware({ sellerAddress: PAYEE, facilitatorUrl }).require("$0.01"));

app.use((_, response) => response.json({ ok: true }));
await runSeller(app, url, {
  /** @returns {Promise<void>} */
  async deposit() {
    await writeContract({ ...gatewayWallet, functionName: "setBalance", args: [token.address, payer, 1_000_000n] });
  },
  /** @returns {Promise<object>} */
  async report() {
    return {
      received: await client.readContract({ ...token, functionName: "balanceOf", args: [PAYEE] }),
      allowance: await client.readContract({ ...token, functionName: "allowance", args: [payer, PERMIT2_ADDRESS] }),
      gateway_total: gatewayTotal,
      identifiers,
    };
  },
});
