// Creates and updates DOM elements. A string always becomes a text node, so text from a seller or an agent is never
// parsed as markup.
/** @import {Child} from "./types.js" */

/** Unicode format characters, which are invisible or reorder the surrounding text. */
const FORMAT_CHARACTERS = /\p{Cf}/gu;

/**
 * Creates an element, with the name and the signature that are conventional for hyperscript.
 * @param {string} selector A tag name followed by any class names, as in `span.badge.success`.
 * @param {Record<string, unknown> | Child} [attributesOrChild] A plain object of attributes, or the first child.
 * @param {...Child} children
 * @returns {HTMLElement}
 */
export function h(selector, attributesOrChild, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);

  if (attributesOrChild?.constructor === Object) {
    applyAttributes(element, /** @type {Record<string, unknown>} */ (attributesOrChild));
    setChildren(element, children);
  } else {
    setChildren(element, /** @type {Child} */ (attributesOrChild), children);
  }
  return element;
}

/**
 * Replaces the children of `element` with `children`.
 * @param {HTMLElement} element
 * @param {...Child} children
 * @returns {void}
 */
export function setChildren(element, ...children) {
  element.replaceChildren(...flattenChildren(children));
}

/**
 * Replaces the children of `container`. If one had the focus, focuses its replacement, or else `container`.
 * @param {HTMLElement} container
 * @param {Child} content
 * @returns {void}
 */
export function setChildrenKeepingFocus(container, content) {
  const focusedControl = container.contains(document.activeElement) ? document.activeElement : null;
  setChildren(container, content);
  if (!focusedControl) return;

  const focusKey = getFocusKey(focusedControl);
  const candidates = [...container.querySelectorAll(focusedControl.tagName)];
  const replacement = candidates.find((candidate) => getFocusKey(candidate) === focusKey);
  const focusTarget = replacement instanceof HTMLElement ? replacement : container;
  container.tabIndex = -1;
  focusTarget.focus({ preventScroll: true });
}

/**
 * Applies `attributes` to `element`. A function becomes an event listener, a name that starts with `--` becomes a CSS
 * custom property, and an attribute whose value is `false` or `undefined` is omitted.
 * @param {HTMLElement} element
 * @param {Record<string, unknown>} attributes
 * @returns {void}
 */
function applyAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name, /** @type {EventListener} */ (value));
    } else if (name.startsWith("--")) {
      element.style.setProperty(name, String(value));
    } else if (value !== false && value !== undefined) {
      element.setAttribute(name, String(value));
    }
  }
}

/**
 * Flattens `child` into nodes and strings, omitting falsy values other than 0.
 * @param {Child} child
 * @returns {(Node | string)[]}
 */
function flattenChildren(child) {
  if (Array.isArray(child)) return child.flatMap(flattenChildren);
  if (child instanceof Node) return [child];
  if (!child && child !== 0) return [];
  return [escapeFormatCharacters(String(child))];
}

/**
 * Replaces each Unicode format character in `text` with a visible escape sequence.
 * @param {string} text
 * @returns {string}
 */
function escapeFormatCharacters(text) {
  return text.replace(FORMAT_CHARACTERS, (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`);
}

/**
 * Returns a key that identifies `control` across renders: the nearest `data-key`, and its URL, name or text.
 * @param {Element} control
 * @returns {string}
 */
function getFocusKey(control) {
  const itemKey = control.closest("[data-key]")?.getAttribute("data-key");
  const controlName = control.getAttribute("href") ?? control.getAttribute("name") ?? control.textContent;
  return `${itemKey} ${controlName}`;
}
