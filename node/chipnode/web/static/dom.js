// DOM and form helpers that the console and the review page share.

import { formatName } from "./format.js";

export const getElement = (id) => document.getElementById(id);

/**
 * Create an element from a `selector` of the form "tag.class.class". Falsy `children` other than 0 are skipped.
 * Strings become text nodes, so received text is never parsed as HTML, and their bidirectional controls are escaped.
 */
export function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const child of children) {
    if (child || child === 0) element.append(child instanceof Node ? child : formatName(child));
  }
  return element;
}

/** Set `variables` as CSS custom properties, from which the style sheet takes sizes and positions. Return `element`. */
export function setCssVariables(element, variables) {
  for (const [name, value] of Object.entries(variables)) element.style.setProperty(`--${name}`, value || 0);
  return element;
}

/** Update `parent` to have `children`, changing only the nodes that differ, so that a text selection is preserved. */
export function patchChildren(parent, children) {
  const oldChildren = [...parent.childNodes];
  oldChildren.slice(children.length).forEach((child) => child.remove());
  children.forEach((child, index) => {
    const oldChild = oldChildren[index];
    if (!oldChild) parent.append(child);
    else if (oldChild.isEqualNode(child)) return;
    // A new image element is blank until it is decoded, whereas an existing one keeps showing its previous source.
    else if (oldChild.nodeName === "IMG" && child.nodeName === "IMG") oldChild.src = child.src;
    else if (oldChild.cloneNode().isEqualNode(child.cloneNode())) patchChildren(oldChild, [...child.childNodes]);
    else oldChild.replaceWith(child);
  });
}

/** Store the fields of `form` in the URL's query, so that they survive a reload. Call `onChange` on each change. */
export function syncFormWithUrl(form, onChange) {
  for (const [name, value] of new URLSearchParams(location.search)) {
    const field = form.elements.namedItem(name);
    if (field?.options && ![...field.options].some((option) => option.value === value)) {
      field.add(new Option(formatName(value), value));
    }
    if (field) field.value = value;
  }
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("change", () => {
    // The page's other forms keep their parameters.
    const otherEntries = [...new URLSearchParams(location.search)].filter(([name]) => !form.elements.namedItem(name));
    const query = new URLSearchParams([...otherEntries, ...Object.entries(getFormValues(form))]);
    history.replaceState(null, "", `?${query}`);
    onChange();
  });
}

/** Return the non-empty fields of `form`, by name. */
export const getFormValues = (form) => Object.fromEntries([...new FormData(form)].filter(([, value]) => value));

/** Set the options of `select` to `names`, sorted. The first option and the selected one are always kept. */
export function setSelectOptions(select, names) {
  const missingNames = new Set([...names, select.value].filter(Boolean));
  for (const option of [...select.options].slice(1)) {
    if (!missingNames.delete(option.value)) option.remove();
  }
  for (const name of missingNames) {
    select.add(
      new Option(formatName(name), name),
      [...select.options].find((option) => option.value > name),
    );
  }
}
