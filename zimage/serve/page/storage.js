// What outlasts a reload. Words go to localStorage at once, and whatever may hold files to IndexedDB.

export const loadText = (name) => JSON.parse(localStorage.getItem(name));
export const saveText = (name, value) => localStorage.setItem(name, JSON.stringify(value));

const settled = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});
const opening = indexedDB.open("zimage");
opening.onupgradeneeded = () => opening.result.createObjectStore("files");
const database = settled(opening);

// A private window may store no files, and the page works without.
const inStore = (mode, work) => database
  .then((opened) => work(opened.transaction("files", mode).objectStore("files")))
  .catch(() => null);

export const load = (key) => inStore("readonly", (store) => settled(store.get(key)));
export const save = (key, value) => inStore("readwrite", (store) => settled(store.put(value, key)));
export const forget = (key) => inStore("readwrite", (store) => settled(store.delete(key)));

// Returns [key, value] for each key that starts so, in the keys' order.
export async function loadAll(prefix) {
  const range = IDBKeyRange.bound(prefix, `${prefix}\uffff`);
  const found = await inStore("readonly", (store) => Promise.all([store.getAllKeys(range), store.getAll(range)].map(settled)));
  const [keys, values] = found ?? [[], []];
  return keys.map((key, index) => [key, values[index]]);
}
