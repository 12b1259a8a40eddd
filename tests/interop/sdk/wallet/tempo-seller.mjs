// mppx's Tempo seller on anvil in Tempo mode. The wallet whose address is the argument holds pathUSD only.
import express from "express";
import { Store } from "mppx";
import { payment } from "mppx/express";
import { Mppx, tempo } from "mppx/server";
import { createClient, custom, http, publicActions, walletActions } from "viem";
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";
import { tempoModerato } from "viem/chains";
import { Abis } from "viem/tempo";
import { startAnvil } from "../anvil.mjs";
import { runSeller } from "./control.mjs";

const PAYEE = "0x1111111111111111111111111111111111111111";
const SPLIT_PAYEE = "0x2222222222222222222222222222222222222222";
const MAX_BASE_FEE = 12_000_000_000n;
const pathUsd = { address: "0x20c0000000000000000000000000000000000000", abi: Abis.tip20 };
const payer = process.argv[2];

const url = await startAnvil(["--network", "tempo", "--hardfork", "T3", "--chain-id", "42431", "--block-time", "0.2"]);
const node = http(url)({});
const transport = custom({
  /**
   * anvil does not accept the optional timeout parameter of `eth_sendRawTransactionSync`.
   * @param {{method: string, params?: unknown[]}} call
   * @returns {Promise<unknown>}
   */
  request: ({ method, params }) =>
    node.request({ method, params: method === "eth_sendRawTransactionSync" ? params.slice(0, 1) : params }),
});
const client = createClient({ chain: tempoModerato, transport, pollingInterval: 50 })
  .extend(publicActions)
  .extend(walletActions);
// The seller offers OUSD first, which anvil lacks. A TIP-20 token exists once its address has this marker as code.
await client.request({ method: "anvil_setCode", params: ["0x20c0000000000000000000006a37DA5C996874BE", "0xef"] });
const sponsor = privateKeyToAccount(generatePrivateKey());
const [faucet] = await client.request({ method: "eth_accounts" });
for (const address of [payer, sponsor.address]) {
  const args = [address, 1_000_000n];
  const hash = await client.writeContract({ ...pathUsd, account: faucet, functionName: "transfer", args });
  await client.waitForTransactionReceipt({ hash });
}
// anvil's gas price starts above the cap on Tempo's base fee (TIP-1067), and falls with each empty block. At such a
// price, the wallet's limit on network fees does not buy enough gas for a transfer.
for (let block = 0; block < 100 && await client.getGasPrice() > MAX_BASE_FEE; block++) {
  await new Promise((resolve) => setTimeout(resolve, 200));
}

const app = express();
const routeOptions = {
  "/default": {},
  "/sponsored": { feePayer: sponsor },
  "/split": { splits: [{ recipient: SPLIT_PAYEE, amount: "0.001" }] },
};
for (const [path, options] of Object.entries(routeOptions)) {
  const defaults = { recipient: PAYEE, testnet: true, store: Store.memory(), getClient: () => client };
  const methods = [tempo.charge({ ...defaults, ...options })];
  const mppx = Mppx.create({ methods, realm: "seller.test", secretKey: "a made-up secret key for this test seller" });
  app.use(path, payment(mppx.charge, { amount: "0.01" }));
}
app.use((_, response) => response.json({ ok: true }));

/** @param {string} owner */
const getBalance = (owner) => client.readContract({ ...pathUsd, functionName: "balanceOf", args: [owner] });
await runSeller(app, url, {
  /** @returns {Promise<object>} */
  async report() {
    return {
      received: await getBalance(PAYEE),
      split_received: await getBalance(SPLIT_PAYEE),
      spent: 1_000_000n - await getBalance(payer),
    };
  },
});
