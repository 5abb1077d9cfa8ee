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
