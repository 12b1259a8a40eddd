-- A payment looks up the locks of its own purchase, however many others are undelivered at the same URL.
CREATE INDEX holds_by_purchase ON holds (request, contents);
DROP INDEX holds_by_request;
