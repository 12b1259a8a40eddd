// Forms and their fields.
import { h } from "./dom.js";
/** @import {Child} from "./types.js" */

/**
 * Renders a form that calls `onSubmit` instead of navigating.
 * @param {(values: Record<string, string>) => unknown} onSubmit Receives the trimmed value of each field, by name.
 * @param {...Child} content
 * @returns {HTMLElement}
 */
export function renderForm(onSubmit, ...content) {
  const form = /** @type {HTMLFormElement} */ (h("form.form", content));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const entries = [...new FormData(form)].map(([name, value]) => [name, String(value).trim()]);
    onSubmit(Object.fromEntries(entries));
  });
  return form;
}

/**
 * Renders a labeled input, with autocompletion and spell checking disabled.
 * @param {string} label
 * @param {string} name
 * @param {Record<string, unknown>} [attributes] Additional attributes of the input.
 * @returns {HTMLElement}
 */
export function renderInputField(label, name, attributes = {}) {
  const input = h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });
  return h("label.field", h("span", label), input);
}

/**
 * Renders a labeled drop-down list.
 * @param {string} label
 * @param {string} name
 * @param {{value: string, text: string}[]} options
 * @param {string} [selectedValue]
 * @returns {HTMLElement}
 */
export function renderSelectField(label, name, options, selectedValue) {
  const optionElements = options.map(({ value, text }) =>
    h("option", { value, selected: value === selectedValue }, text),
  );
  return h("label.field", h("span", label), h("select", { name }, optionElements));
}
