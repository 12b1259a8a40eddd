// Routes the Node.js clients that NODE_USE_ENV_PROXY does not cover through HTTPS_PROXY: an http.Agent or https.Agent
// that the program constructs, and fetch after setGlobalDispatcher(new Agent()).
// Loaded with NODE_OPTIONS=--require. A program's own proxy agent or connector is not changed.
"use strict";

/** @typedef {(error: Error | null, socket?: import("node:net").Socket) => void} ConnectCallback */

const DISPATCHER = Symbol.for("undici.globalDispatcher.2");
const MAX_RESPONSE_BYTES = 65536;

/**
 * Returns `host` in lower case, without the brackets of an IPv6 literal.
 * @param {string} host
 */
const normalizeHost = (host) => host.replace(/^\[|\]$/g, "").toLowerCase();

/**
 * Returns the proxy URL for a destination, or undefined if the connection is direct.
 * @param {string} host
 * @param {number} port
 * @returns {URL | undefined}
 */
function getProxyUrl(host, port) {
  const { HTTPS_PROXY: url, NO_PROXY: noProxy = "" } = process.env;
  if (!url) return undefined;
  const proxy = new URL(url);
  const isProxy = host === normalizeHost(proxy.hostname) && port === Number(proxy.port);
  const exemptNames = noProxy.split(",").map((name) => normalizeHost(name.trim()).replace(/^\*?\./, ""));
  const isExempt = exemptNames.some((name) => name && (host === name || host.endsWith(`.${name}`)));
  return isProxy || isExempt ? undefined : proxy;
}

/**
 * Opens a CONNECT tunnel. A refusal becomes an error that includes the proxy's response.
 * @param {URL} proxy
 * @param {string} host
 * @param {number} port
 * @param {ConnectCallback} callback
 */
function openTunnel(proxy, host, port, callback) {
  const target = `${host.includes(":") ? `[${host}]` : host}:${port}`;
  const userInfo = decodeURIComponent(`${proxy.username}:${proxy.password}`);
  const credentials = proxy.username ? `Proxy-Authorization: Basic ${Buffer.from(userInfo).toString("base64")}\r\n` : "";
  const socket = require("node:net").connect({ host: normalizeHost(proxy.hostname), port: Number(proxy.port), noDelay: true });
  let response = "";
  /** @param {Error} [error] */
  const finish = (error) => {
    socket.off("readable", onReadable).off("error", finish).off("end", onEnd);
    if (error) socket.destroy();
    callback(error ?? null, error ? undefined : socket);
  };
  const onEnd = () => finish(new Error(`the proxy closed the connection to ${target}`));
  const onReadable = () => {
    for (let chunk; (chunk = socket.read()) !== null; ) response += chunk.toString();
    const headEnd = response.indexOf("\r\n\r\n");
    if (headEnd >= 0 && /^HTTP\/1\.[01] 2/.test(response)) finish();
    else if (headEnd >= 0 || response.length > MAX_RESPONSE_BYTES) {
      finish(new Error(`the proxy refused ${target}: ${response.split("\r\n")[0]} ${response.slice(headEnd).trim()}`));
    }
  };
  socket.on("readable", onReadable).on("error", finish).on("end", onEnd);
  socket.write(`CONNECT ${target} HTTP/1.1\r\nHost: ${target}\r\n${credentials}\r\n`);
}

/** Makes fetch replace a plain global Agent with Node's EnvHttpProxyAgent, constructed with that Agent's options. */
function patchFetch() {
  const globals = /** @type {Record<symbol, any>} */ (/** @type {unknown} */ (globalThis));
  const { setGlobalProxyFromEnv } = require("node:http");
  if (!setGlobalProxyFromEnv) return;
  const originalFetch = globalThis.fetch;
  globalThis.fetch = function fetch(input, init) {
    const options = getPlainAgentOptions(globals[DISPATCHER]);
    if (options && process.env.HTTPS_PROXY) {
      // Node does not export the class, so it is read from a temporary instance.
      const restoreGlobals = setGlobalProxyFromEnv();
      const EnvHttpProxyAgent = globals[DISPATCHER].constructor;
      restoreGlobals();
      globals[DISPATCHER] = new EnvHttpProxyAgent(options);
    }
    return originalFetch(input, init);
  };
}

/**
 * Returns the options of `dispatcher` if it is an undici Agent with no custom connector or Unix socket.
 * @param {Record<symbol, any> | undefined} dispatcher
 * @returns {object | undefined}
 */
function getPlainAgentOptions(dispatcher) {
  if (!dispatcher || !/^_?Agent$/.test(dispatcher.constructor.name)) return undefined;
  const key = Object.getOwnPropertySymbols(dispatcher).find((symbol) => symbol.description === "options");
  const options = (key && dispatcher[key]) ?? {};
  const hasCustomTransport = typeof options.connect === "function" || options.connect?.socketPath || options.socketPath;
  return hasCustomTransport ? undefined : options;
}

/**
 * Patches every agent of a class. A proxy agent is unaffected, because it overrides createConnection.
 * @param {import("node:http").Agent} prototype
 * @param {boolean} isTls
 */
function patchAgentClass(prototype, isTls) {
  const createDirectConnection = prototype.createConnection;
  /**
   * @this {import("node:http").Agent & { options?: { proxyEnv?: unknown } }}
   * @param {Parameters<typeof createDirectConnection>[0]} options
   * @param {Parameters<typeof createDirectConnection>[1]} callback
   * @returns {ReturnType<typeof createDirectConnection>}
   */
  prototype.createConnection = function (options, callback) {
    // An agent with proxyEnv, such as the global agent, uses the proxy without this patch.
    const needsPatch = typeof options === "object" && !options.socketPath && !("socket" in options) && !this.options?.proxyEnv;
    const host = normalizeHost(options.host ?? "localhost");
    const port = Number(options.port);
    const proxy = needsPatch ? getProxyUrl(host, port) : undefined;
    if (!proxy || typeof callback !== "function") return createDirectConnection.call(this, options, callback);
    openTunnel(proxy, host, port, (error, socket) => {
      if (error || !isTls) return callback(error, /** @type {import("node:net").Socket} */ (socket));
      const tlsSocket = /** @type {import("node:tls").TLSSocket} */ (
        createDirectConnection.call(this, Object.assign({}, options, { socket }))
      );
      // Node fails a request whose socket has unread data, so the socket is handed over only after the handshake.
      /** @param {Error} [handshakeError] */
      const finish = (handshakeError) => callback(handshakeError ?? null, tlsSocket.off("error", finish));
      tlsSocket.once("error", finish).once("secureConnect", finish);
    });
    return undefined;
  };
}

patchFetch();
patchAgentClass(require("node:http").Agent.prototype, false);
patchAgentClass(require("node:https").Agent.prototype, true);
