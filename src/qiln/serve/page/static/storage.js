// What a reload must not lose. It stays in this tab, and apart from servers under other prefixes.

const place = (name) => `qiln ${location.pathname} ${name}`;

export function load(name) {
  try {
    return JSON.parse(sessionStorage.getItem(place(name)));
  } catch {
    return null; // the browser forbids storage
  }
}

/** False if storage is forbidden or full. */
export function save(name, value) {
  try {
    sessionStorage.setItem(place(name), JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
