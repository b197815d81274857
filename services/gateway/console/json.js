// Lays JSON out from its text. Parsing would round long numbers, and a reviewer must see what will run.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/g;
const TOP_LEVEL_KEY = /,?\n {2}("[^"\\]*(?:\\.[^"\\]*)*"): /;
// These reorder the text around them, so that it reads as something else.
const DIRECTION_CONTROLS = /[\u202a-\u202e\u2066-\u2069]/g;

/**
 * @param {string} text
 * @returns {Record<string, unknown> | undefined}
 */
export function parseObject(text) {
  try {
    const value = JSON.parse(text);
    return value && typeof value === 'object' && !Array.isArray(value) ? value : undefined;
  } catch {
    return undefined;
  }
}

/** @param {string} text */
const revealed = (text) => text.replace(DIRECTION_CONTROLS, (control) => `\\u${control.charCodeAt(0).toString(16)}`);

/** @param {string} json */
export function indented(json) {
  if (!parseObject(json)) return json;
  let depth = 0;
  const newline = () => `\n${'  '.repeat(Math.min(depth, 20))}`;
  const pieces = (json.match(TOKEN) ?? []).map((token) => {
    if (token === '{' || token === '[') depth += 1;
    if (token === '}' || token === ']') depth -= 1;
    if (token === '{' || token === '[' || token === ',') return token + newline();
    if (token === '}' || token === ']') return newline() + token;
    if (token === ':') return ': ';
    return token.startsWith('"') ? revealed(JSON.stringify(JSON.parse(token))) : token.replace(/\s/g, '');
  });
  return pieces.join('');
}

/**
 * An object's members for display, or nothing if the text is not an object.
 * @param {string} json
 */
export function members(json) {
  if (!parseObject(json)) return undefined;
  const parts = indented(json).slice(0, -2).split(TOP_LEVEL_KEY);
  const found = [];
  for (let index = 1; index < parts.length; index += 2) {
    const isText = parts[index + 1].startsWith('"');
    const value = isText ? revealed(JSON.parse(parts[index + 1])) : parts[index + 1].replaceAll('\n  ', '\n');
    found.push({ name: revealed(JSON.parse(parts[index])), value, isText });
  }
  return found;
}
