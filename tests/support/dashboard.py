"""Actions and locators for a Playwright page that shows the dashboard."""


def locate_lane(page, name):
    return page.locator(".lane").filter(has=page.get_by_text(name, exact=True))


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()
